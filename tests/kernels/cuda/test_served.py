"""The cuda back end as start-up chooses it, and in a real server."""

import os
import re
import subprocess
import sys

import pytest
import torch
from triton.compiler.errors import CompilationError

from llama_serve.backends.cuda import graphs
from llama_serve.backends.cuda.backend import CudaBackend
from llama_serve.config.settings import Settings
from llama_serve.engine.startup.backend import choose_backend, count_gpus
from llama_serve.engine.startup.warmup import warm_up
from llama_serve.errors import FatalError
from llama_serve.layers.decoder import Decoder
from llama_serve.models.registry import open_model
from llama_serve.parallel.group import Group
from tests.kernels.cuda.device import ALONE
from tests.support.servers import FORKING, Server, serving

REQUESTS = [
    {"prompt": [*range(5, 65)], "n_predict": 3},
    {"prompt": [7, 8, 9] * 4, "n_predict": 4, "temperature": 0.8, "top_k": 40, "seed": 1},
]


def test_two_ranks_give_the_reference_servers_tokens(families):
    def serve(backend, num_ranks):
        flags = ["--model", families["llama3.2"], "--backend", backend, "--ranks", num_ranks]
        flags += ["--dtype", "float32", "--max_batch_size", 2, "--draft_tokens", 3]  # three graphs
        with serving([*FORKING, "tests.kernels.cuda.interpreter"], *flags) as server:
            assert server.http.get("/props").json()["backend"] == backend
            replies = [server.complete(**request, ignore_eos=True) for request in REQUESTS]
            server.process.terminate()
            assert (server.wait_gone(30), server.errors()) == (0, [])
        return [reply["tokens"] for reply in replies]

    num_ranks = 1 if torch.cuda.device_count() == 1 else 2  # NCCL shares no GPU.
    assert serve("cuda", num_ranks) == serve("reference", 1)


COMPILES_AND_THEN_HANGS = """
import time, triton
from llama_serve import cli
from llama_serve.backends.cuda.graphs import Graphs
from llama_serve.engine.startup import backend

def capture(*_):
    for _ in range(20):
        time.sleep(0.2)
        triton.knobs.compilation.listener(cache_hit=False)
    print("compiled", flush=True)
    time.sleep(300)

Graphs._capture, backend.compare_with_reference = capture, lambda *_: None
cli.main()
"""


def test_the_startup_timeout_spares_compiling_but_ends_a_hang(tiny):
    env = os.environ | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    flags = ["--model", tiny, "--backend", "cuda", "--startup_timeout", 3]
    with Server([sys.executable, "-c", COMPILES_AND_THEN_HANGS], *flags, env=env) as server:
        assert server.process.wait(120) == 1
        assert "compiled" in server.log
        (error,) = server.errors()
        assert re.search(r"did not warm up within --startup_timeout.*--eager.*NCCL_", error)


@pytest.fixture
def pick(tiny, monkeypatch):
    """With no GPU, the self-test is made to fail or is left out, so no device is ever touched."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))

    def pick(group=ALONE, **flags):
        return choose_backend(Settings(**flags), group, open_model(tiny))

    yield pick
    torch.set_num_threads(1)


def in_a_kernel(reason):
    error = CompilationError("def kernel(): ...", None)
    error.__cause__ = CompilationError("def helper(): ...", None, reason)
    return error


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (RuntimeError("Failed to find C compiler.\nSet CC."), "Failed to find C compiler."),
        (subprocess.CalledProcessError(1, "gcc"), "Command 'gcc' returned"),
        (ModuleNotFoundError("No module named 'triton'"), "No module named 'triton'"),
        (in_a_kernel("unsupported type"), "unsupported type"),
    ],
)
def test_a_gpu_falls_back_when_its_kernels_cannot_be_built(
    pick, monkeypatch, caplog, error, reason
):
    def fail(*_):
        raise error

    monkeypatch.setattr(CudaBackend, "__init__", fail)
    monkeypatch.setattr(Group, "synchronize", lambda _: None)
    gpu = Group(torch.device("cuda", 0))
    assert pick(gpu).name == "reference"
    assert f"the cuda back end cannot be used: {reason}" in caplog.text
    with pytest.raises(FatalError, match=reason):
        pick(gpu, backend="cuda")


def test_a_self_test_that_wrecks_the_gpu_does_not_fall_back(pick, monkeypatch):
    def fail(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(CudaBackend, "__init__", fail)
    monkeypatch.setattr(Group, "synchronize", fail)
    with pytest.raises(FatalError, match=r"illegal memory access.*--backend reference"):
        pick(Group(torch.device("cuda", 0)))


@pytest.mark.parametrize(
    ("flags", "largest"),
    [
        ({}, [64]),
        ({"max_batch_size": 200}, [200]),
        ({"max_batch_size": 4, "draft_tokens": 20}, [21]),
        ({"eager": True}, []),
    ],
)
def test_graphs_cover_a_full_batch_and_a_whole_draft(pick, monkeypatch, flags, largest):
    monkeypatch.setattr(
        "llama_serve.engine.startup.backend.compare_with_reference", lambda *_: None
    )
    assert pick(backend="cuda", **flags).buckets[-1:] == largest


def test_graphs_that_disagree_are_given_up_unless_cuda_was_asked_for(tiny, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "TOLERANCE", -1)
    model = Decoder(open_model(tiny), CudaBackend(ALONE, torch.float32, graph_tokens=1))
    with pytest.raises(FatalError, match="--eager"):
        warm_up([(Settings(backend="cuda", max_seq_len=32), model)])
    warm_up([(Settings(max_seq_len=32), model)])
    assert "FALLING BACK to eager steps" in caplog.text


def test_what_the_back_end_lacks_is_named(monkeypatch):
    settings = Settings(backend="cuda")
    monkeypatch.setattr("llama_serve.engine.startup.backend.find_spec", lambda _: None)
    with pytest.raises(FatalError, match="needs Triton"):
        count_gpus(settings)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(FatalError, match="needs a GPU"):
        count_gpus(settings)
