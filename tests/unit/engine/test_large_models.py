"""What fits on 24 GB cards, by the sizing functions. The models have real shapes and no values."""

import re
from types import SimpleNamespace

import pytest
import torch

from llama_serve.backends.cuda.backend import CudaBackend
from llama_serve.backends.cuda.kernels import elementwise
from llama_serve.config.settings import Settings
from llama_serve.engine.request import Request, Row
from llama_serve.engine.runner import Runner
from llama_serve.engine.scheduler import ScheduledStep
from llama_serve.engine.startup import host_advice, host_experts, memory, placement, warmup_steps
from llama_serve.engine.startup.capacity import DEFAULT_BATCH_SIZE, STEP_TOKENS, Capacity
from llama_serve.engine.startup.fit import announce_weights, estimate_context_tokens
from llama_serve.errors import FatalError
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.models import llama, qwen3_moe
from llama_serve.parallel.group import Group
from llama_serve.parallel.sharding import Shard
from llama_serve.quant.format import FORMATS
from tests.kernels.cuda.shapes import hollow
from tests.support import drive
from tests.support.real_shapes import Typed, llama_70b
from tests.unit.engine.test_gpu_memory import FakeGpu

GIB = 2**30
CARD_BYTES = 24_080 * 2**20  # A little less than CUDA finds on an RTX 3090 or 4090.
CONTEXT_BYTES = GIB // 2  # CUDA's own, which is not free when the ranks measure


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(total_memory=CARD_BYTES, host_bytes=64 * GIB)

    def read(_):
        return memory.GpuMemory(card.total_memory, card.total_memory - CONTEXT_BYTES, 0)

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(memory, "read_gpu_memory", read)
    monkeypatch.setattr(host_experts, "available_memory_bytes", lambda: card.host_bytes)
    return card


@torch.inference_mode()
def test_llama_70bs_activations_take_under_half_of_their_estimate(monkeypatch):
    """The cuda back end makes its tensors on the device "meta", and launches no kernel."""
    monkeypatch.setattr(
        type(elementwise._act_and_mul), "__getitem__", lambda *_: lambda *_, **__: 0
    )
    ops = CudaBackend(Group(torch.device("meta")), torch.bfloat16)
    ops.download = lambda words: None
    model = Decoder(hollow(llama.FAMILY, llama_70b(2), FORMATS["Q4_K"]), ops)
    num_tokens, batch_size = STEP_TOKENS["cuda"], DEFAULT_BATCH_SIZE
    monkeypatch.setitem(STEP_TOKENS, "meta", num_tokens)
    runner, gpu = Runner(model, 8, num_tokens), FakeGpu()
    gpu.total = CARD_BYTES
    with gpu:
        for step in warmup_steps.list_costliest_steps(model, Capacity((8,), 4096, batch_size)):
            rows = [Row(Request(warmup_steps.COSTLIEST_JOB))] * len(step.logit_rows)
            runner.submit(ScheduledStep(step, rows, []))
    gate_and_up = num_tokens * 2 * 28_672 * 2
    assert gate_and_up < gpu.held < memory.GPU_ACTIVATION_BYTES / 2


@pytest.fixture(scope="module")
def mixture():
    """About 30 GiB, nearly all of it experts."""
    sizes = {"hidden_size": 4096, "moe_intermediate_size": 14_336, "num_hidden_layers": 40}
    config = qwen3_moe.Config(**sizes, num_experts=8, num_experts_per_tok=2, head_dim=128)
    return ModelSource(qwen3_moe.FAMILY, config, Typed(lambda name: "Q4_K"))


def start(source, **flags):
    settings, ops = (
        Settings(max_seq_len=8192, **flags),
        drive.make_backend("reference", torch.bfloat16),
    )
    with host_advice.advising(host_advice.advise(settings, source, ops)):
        return announce_weights(settings, source, ops)


def test_the_error_names_the_fewest_layers_that_leave_room_for_the_context(card, mixture):
    with pytest.raises(FatalError, match=r"--n_cpu_moe \d+ would make it fit") as raised:
        start(mixture)
    count = int(re.findall(r"--n_cpu_moe (\d+)", str(raised.value))[0])
    layer_bytes = 8 * 3 * 4096 * 14_336 * 4.5 / 8
    moved = start(mixture, n_cpu_moe=count) - start(mixture, cpu_moe=True)
    assert moved == pytest.approx((40 - count) * layer_bytes, rel=0.03)
    usual = {"memory_fraction": memory.GPU_MEMORY_FRACTION}  # The advice keeps within it.
    fewer, enough = (
        estimate_context_tokens(Settings(n_cpu_moe=n, **usual), mixture, Shard(0, 1), None)
        for n in (count - 1, count)
    )
    assert fewer < 8192 <= enough


def test_a_model_that_would_go_to_transformers_gets_the_same_advice(card, mixture, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    ranks = placement.Ranks(1, 1)
    with pytest.raises(FatalError, match=r"--n_cpu_moe \d+ would") as raised:
        placement._require_memory(mixture, Settings(), ranks)
    count = int(re.findall(r"--n_cpu_moe (\d+)", str(raised.value))[0])
    placement._require_memory(mixture, Settings(n_cpu_moe=count), ranks)


def test_placement_gives_up_the_default_fraction_as_a_start_does(card, monkeypatch):
    """Weights of 20 GiB and a step need more than 0.9 of the card."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    source = ModelSource(llama.FAMILY, llama_70b(41), Typed(lambda name: "Q4_K"))
    ranks = placement.Ranks(1, 1)
    assert 19.5 < start(source) / GIB < 20.5
    placement._require_memory(source, Settings(max_seq_len=4096), ranks)
    with pytest.raises(FatalError, match="raise --memory_fraction"):
        placement._require_memory(source, Settings(memory_fraction=0.9), ranks)


def test_host_memory_must_hold_the_experts(card, mixture):
    card.host_bytes = 8 * GIB
    with pytest.raises(
        FatalError, match=r"needs 30\.\d GiB of host memory for experts but has 7\.0"
    ):
        start(mixture, cpu_moe=True)
    with pytest.raises(FatalError, match="for its weights") as raised:
        start(mixture)
    assert "--n_cpu_moe" not in str(raised.value)
