"""Start-up's check of the links, on real gloo ranks with injected faults."""

import logging
import time
from datetime import timedelta
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist

from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.engine.runner import Runner
from llama_serve.engine.startup import link_report
from llama_serve.errors import FatalError, PeerError
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.models.registry import tiny_config
from llama_serve.parallel import links, store
from llama_serve.parallel.group import Group
from llama_serve.parallel.peer_errors import translate_peer_errors
from llama_serve.parallel.pipeline import NcclPipelineGroup, PipelineGroup
from llama_serve.parallel.subsets import Subgroup, take_ranks
from tests.support import drive, forks

CPU = torch.device("cpu")


def zeros(x):
    x.zero_()


def last_of_many(x):
    x[-1, -1] += len(x) > 1


def not_a_number(x):
    x[0, 0] = torch.nan


def spoiling(method, spoil):
    """Spoil what arrives: the method's result, or else its last argument."""

    def call(*arguments):
        result = method(*arguments)
        spoil(arguments[-1] if result is None else result)
        return result

    return call


def verdict(group, collectives):
    try:
        links.check_links(group, collectives)
        text = ""
    except FatalError as error:
        text = str(error)
    assert group.world.share(text.encode() or b"ok") == (text.encode() or b"ok")  # All ranks agree.
    return text


FAULTS = [
    (3, Group, "all_reduce", zeros, "an all-reduce gave rank 3 1024 wrong values of 1024"),
    (1, Group, "all_reduce", last_of_many, "an all-reduce gave rank 1 1 wrong values of 131072"),
    (0, Group, "gather", not_a_number, "a gather gave rank 0 1 wrong"),
    (2, PipelineGroup, "receive_states", last_of_many, "a send from stage 0 gave rank 2 1 wrong"),
    (1, PipelineGroup, "_fill", zeros, "a send from stage 1 gave rank 1 1024 wrong"),
    (3, NcclPipelineGroup, "receive_states", zeros, "a send from stage 0 gave rank 3 1024 wrong"),
    (0, NcclPipelineGroup, "_await", last_of_many, "a send from stage 1 gave rank 0 1 wrong"),
    (2, CpuBackend, "all_reduce", last_of_many, "an all-reduce gave rank 2 1 wrong"),
    (0, CpuBackend, "gather", zeros, "a gather gave rank 0 1024 wrong"),
]


def check_with_each_fault():
    group = Group.join(CPU, 60, num_stages=2)
    as_nccl, ops = group.with_nccl_pipeline(), drive.make_backend("cpu", torch.float32, group)
    ways = {NcclPipelineGroup: (as_nccl, as_nccl), CpuBackend: (group, ops)}
    verdicts = []
    for rank, owner, name, spoil, _ in FAULTS:
        way = ways.get(owner, (group, group))
        assert verdict(*way) == ""
        with pytest.MonkeyPatch.context() as patch:
            if group.world_rank == rank:
                patch.setattr(owner, name, spoiling(getattr(owner, name), spoil))
            verdicts.append(verdict(*way))
    group.leave()
    return verdicts


def test_a_wrong_value_on_any_link_is_every_ranks_error():
    for text, (*_, expected) in zip(forks.on_ranks(4, check_with_each_fault), FAULTS, strict=True):
        assert expected in text
        assert text.endswith(links.CURES["cpu"])


def check_a_model_without_rank_0():
    group = take_ranks(Group.join(CPU, 60), [1, 2], 60)
    verdicts = [verdict(group, group)]
    for rank, name in [(0, "to_rank_0"), (1, "from_rank_0"), (2, "all_reduce")]:
        with pytest.MonkeyPatch.context() as patch:
            if group.world_rank == rank:
                patch.setattr(Subgroup, name, spoiling(getattr(Subgroup, name), last_of_many))
            verdicts.append(verdict(group, group))
    group.world.leave()
    return verdicts


def test_the_links_of_a_model_on_some_ranks_are_checked():
    sound, *faulty = forks.on_ranks(3, check_a_model_without_rank_0)
    assert sound == ""
    assert "a send to rank 0 gave rank 0 1 wrong" in faulty[0]
    assert "a send from rank 0 gave rank 1 1 wrong" in faulty[1]
    assert "an all-reduce gave rank 2 1 wrong" in faulty[2]


@torch.inference_mode()
def report_with_each_cost():
    """Only a made-up clock runs: an all-reduce advances it, and so do the head's logits."""
    group, lines, now_ns = Group.join(CPU, 60), BufferingHandler(9), [0]
    link_report.log.addHandler(lines)
    link_report.log.setLevel(logging.INFO)
    source = ModelSource.random(*tiny_config("qwen3"), torch.float32)
    runner = Runner(Decoder(source, drive.make_backend("reference", torch.float32, group)), 2, 4)

    def taking(cost_us, method):
        def call(*arguments):
            now_ns[0] += 1000 * cost_us
            return method(*arguments)

        return call

    for all_reduce_us, head_us in [(20, 0), (300, 100_000), (300, 300)]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "perf_counter_ns", lambda: now_ns[0])
            patch.setattr(time, "perf_counter", lambda: now_ns[0] / 1e9)
            patch.setattr(Group, "all_reduce", taking(all_reduce_us, Group.all_reduce))
            patch.setattr(Decoder, "logits", taking(head_us, Decoder.logits))
            link_report.report_links("m", runner)
    group.leave()
    return [line.getMessage() for line in lines.buffer], source.config.num_hidden_layers


def test_stages_are_suggested_only_where_all_reduces_take_most_of_a_step():
    lines, num_layers = forks.on_ranks(2, report_with_each_cost)
    assert lines == [
        "m: an all-reduce of one token takes 20 us",
        "m: an all-reduce of one token takes 300 us",
        f"m: an all-reduce of one token takes 300 us, and {2 * num_layers + 1} take most of a "
        "decode step; try --pipeline 2",
    ]


SYSTEM = "ncclSystemError: System call (e.g. socket, malloc) or external library call failed. "
CUDA = "ncclUnhandledCudaError: Call to CUDA function failed."
SEGMENT = "Error while creating shared memory segment /dev/shm/nccl-Xq1 (size 9637888)"


@pytest.mark.parametrize(
    ("kind", "last_error", "expected"),
    [
        (SYSTEM, SEGMENT, r"NCCL failed: Error while .*/dev/shm/nccl-Xq1 .*--shm-size"),
        (
            CUDA,
            "Cuda failure 2 'out of memory'",
            "NCCL failed: Cuda .*memory'; .*--memory_fraction",
        ),
        (CUDA, "Failed to CUDA calloc 10485760 bytes", "NCCL failed: Failed .*--memory_fraction"),
        (CUDA, "Cuda failure 217 'peer access is not supported'", "NCCL .*NCCL_P2P_DISABLE=1"),
        (CUDA, "", "NCCL failed: Call to CUDA function failed; NCCL_DEBUG=INFO"),
        ("ncclRemoteError: A call failed.", "Connection closed", "another rank has died.*closed"),
    ],
)
def test_nccls_own_cause_is_in_the_error_line(kind, last_error, expected):
    text = (
        "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, unhandled error "
        f"(run with NCCL_DEBUG=INFO for details), NCCL version 2.28.9\n{kind}\nLast error:\n"
        f"{last_error}\nException raised from create at NCCLUtils.cpp:94"
    )
    with pytest.raises(PeerError, match=rf"\A{expected}[^\n]*\Z"), translate_peer_errors():
        raise dist.DistBackendError(text)


def test_a_restart_clears_the_key_that_would_abort_it(monkeypatch):
    """torch's NCCL watchdog looks for the key under no prefix, in the store of torchrun's agent."""
    agent = store.host_on_loopback()
    agent.set("exception_dump", "0000")
    variables = {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for name, value in (variables | {"MASTER_ADDR": agent.host, "MASTER_PORT": agent.port}).items():
        monkeypatch.setenv(name, str(value))
    store.open_store(timedelta(seconds=30))
    assert not agent.check(["exception_dump"])
