"""A family that computes outside the back end's ops is refused before anything is loaded."""

from dataclasses import replace

import pytest
import torch

from llama_serve.layers.block import Residual
from llama_serve.layers.source import ModelSource
from llama_serve.layers.tracing import UnrecordedOperationError
from llama_serve.models.registry import tiny_config


def with_mlp_wrapped(compute):
    """Llama, with `compute(x, mlp)` in place of each MLP."""
    family, config = tiny_config("llama2")

    class Wrapped:
        cache_spec = None

        def __init__(self, layer):
            self.layer = layer

        def __call__(self, x, step):
            return compute(x, lambda x: self.layer(x, step))

    def block(config, load, index):
        attention, mlp = family.block(config, load, index)
        return attention, Residual(mlp.norm, Wrapped(mlp.layer))

    return ModelSource.random(replace(family, block=block), config, torch.float32)


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, mlp: mlp(x * 2),
        lambda x, mlp: 0.5 * mlp(x),
        lambda x, mlp: mlp(x) + x,
        lambda x, mlp: mlp(x).mul_(2),
        lambda x, mlp: mlp(torch.tanh(x)),
        lambda x, mlp: mlp(torch.cat([x, x])),
        lambda x, mlp: mlp(torch.ones(1) * x),
        lambda x, mlp: mlp(x[:, :8]),
        lambda x, mlp: mlp(x) if x.any() else x,
        lambda x, mlp: mlp(x) if len(x) > 1 else x,
        lambda x, mlp: torch.zeros(1, 72),
    ],
)
def test_arithmetic_in_a_layer_is_an_error(compute):
    with pytest.raises(UnrecordedOperationError, match=r"step\.ops.*extending\.md"):
        with_mlp_wrapped(compute)


def test_passing_activations_from_op_to_op_is_not():
    assert len(with_mlp_wrapped(lambda x, mlp: mlp(mlp(x))).whole.cache_specs) == 3
