"""The gated MLP: down(silu(gate(x)) * up(x)). Ranks split its intermediate units."""

from torch import Tensor

from llama_serve.errors import UnsupportedModelError
from llama_serve.layers.block import ForwardPass
from llama_serve.layers.loader import Loader, Split


class MLP:
    cache_spec = None

    def __init__(
        self,
        load: Loader,
        hidden_size: int,
        intermediate_size: int,
        activation: str,  # config.json's hidden_act
        *,
        gate_up_names: str | tuple[str, str] = ("gate_proj", "up_proj"),  # or one, if fused
        bias: bool = False,
    ) -> None:
        require_silu(activation)
        units = Split(load.shard.ffn(load.layer, intermediate_size), intermediate_size)
        self.gate_up = load.column_parallel(gate_up_names, hidden_size, [units, units], bias)
        self.down = load.row_parallel("down_proj", units, hidden_size, bias)

    def __call__(self, x: Tensor, step: ForwardPass) -> Tensor:
        ops = step.ops
        return ops.linear(ops.act_and_mul(ops.linear(x, self.gate_up)), self.down)


def require_silu(activation: str) -> None:
    if activation not in ("silu", "swish"):
        raise UnsupportedModelError(f"unknown hidden_act {activation!r}; known: silu")
