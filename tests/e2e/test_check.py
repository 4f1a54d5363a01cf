"""`llama-serve check`: it passes a sound back end, and catches wrong kernels, crashes and hangs."""

import dataclasses
import itertools
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import msgspec
import psutil
import pytest
import torch

from llama_serve import check
from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.check import model, server, speed, suite, supervisor
from llama_serve.check.rig import Rig, Target
from llama_serve.check.supervisor import Part
from llama_serve.check.table import Result
from llama_serve.errors import FatalError
from llama_serve.layers.source import ModelSource
from llama_serve.models import llama, qwen3, qwen3_moe
from llama_serve.models.registry import tiny_config
from llama_serve.parallel.sharding import Shard
from llama_serve.quant.format import FORMATS, format_of
from llama_serve.weights.quantize_on_load import CHOICES

ROOT = Path(__file__).parents[2]
CPU = Target("cpu", torch.bfloat16, num_gpus=0, is_quick=True)
TINY = speed.Scale(
    msgspec.convert(msgspec.to_builtins(model.QUICK_CONFIG), llama.Config),
    {
        "decode": speed.Workload(1, 4, 3),
        "prefill": speed.Workload(1, 40, 1),
        "batch": speed.Workload(5, 20, 3),
    },
    probe_bytes=1 << 16,
    probe_width=32,
    turn=(100, 50),
)


@pytest.fixture(autouse=True)
def _as_a_worker(monkeypatch):
    monkeypatch.chdir(ROOT)  # Workers import this module for the checks that it plants.
    monkeypatch.setenv("WORLD_SIZE", "1")
    with torch.inference_mode():
        yield
    torch.set_num_threads(1)


def read_table(text):
    """Each row's (name, status, detail)."""
    return re.findall(r"^  (.+?) +(ok|slow|skipped|FAILED) +[\d.]+ s  (.*)$", text, re.MULTILINE)


def test_the_cpu_back_end_passes():
    command = [sys.executable, "-m", "llama_serve", "check", "--backend", "cpu", "--quick"]
    own_server = {"LLAMA_API_KEY": "secret", "LLAMA_ARG_MODELS_DIR": "/nowhere"}
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | own_server)
    assert run.returncode == 0, run.stdout + run.stderr
    rows = read_table(run.stdout)
    passed = [name for name, status, _ in rows if status == "ok"]
    assert {"attention, long", "all-reduce", *(f"linear, {name}" for name in FORMATS)} < set(passed)
    assert passed.count("eager") == passed.count("start-up") == 3
    assert passed.count("links") == 2
    assert passed[-6:] == ["start", "stream", "crowd", "tools", "schema", "stop"]
    assert {row for row in rows if row[1] != "ok"} == {
        ("graphs", "skipped", "only the cuda back end has graphs"),
        ("every row", "skipped", "it needs a GPU"),
    }


def test_the_same_checks_drive_the_cuda_back_end():
    """A few rows, since the whole table takes Triton's interpreter minutes."""
    target = suite.choose_target("cuda", "auto", is_quick=True)
    _, kernels, one_rank, *_ = suite.plan(target)
    rig = Rig(target, rank=0)
    for each in (suite.describe, kernels.checks["add_norm"], one_rank.checks["graphs"]):
        assert each(rig).status == "ok"


def shifted_table(embed):
    return lambda ops, batch, table, first_id: embed(ops, batch, table, max(first_id - 1, 0))


def no_amplitude(rotation):
    return lambda ops, batch, frequencies, amplitude, *axes: rotation(
        ops, batch, frequencies, 1.0, *axes
    )


def no_epsilon(add_norm):
    return lambda ops, x, rest, norm, *join: add_norm(
        ops, x, rest, dataclasses.replace(norm, eps=0.0), *join
    )


def no_gate(_):
    def gated(ops, gate_up, _activation):
        width = gate_up.shape[1] // 2
        return ops.linear(gate_up, ops.matrix([torch.eye(2 * width)[width:]]))

    return gated


def one_key_too_many(attention):
    def wrong(ops, *arguments):
        spec = arguments[4]
        wider = dataclasses.replace(spec, window=spec.window and spec.window + 1)
        return attention(ops, *arguments[:4], wider, *arguments[5:])

    return wrong


def no_top_p(sample):
    def wrong(ops, logits, draws, uploaded):
        uploaded = uploaded.clone()
        uploaded.view(torch.float32)[:, 2] = 1
        return sample(ops, logits, draws, uploaded)

    return wrong


def lost_fifth_bit(matrix):
    def spoil(part):
        is_hit = format_of(part) == FORMATS["Q5_0"]
        return dataclasses.replace(part, codes=part.codes & 15) if is_hit else part

    return lambda ops, parts, bias=None: matrix(ops, [*map(spoil, parts)], bias)


@pytest.mark.parametrize(
    ("method", "spoil", "names"),
    [
        ("embed", shifted_table, ["embed"]),
        ("rope_table", no_amplitude, ["rotation"]),
        ("add_norm", no_epsilon, ["add_norm"]),
        ("act_and_mul", no_gate, ["gated", "eager"]),
        ("attention", one_key_too_many, ["attention, window", "eager"]),
        ("sample", no_top_p, ["sample"]),
        ("matrix", lost_fifth_bit, ["linear, Q5_0", "embed"]),
    ],
)
def test_a_wrong_kernel_fails_its_row(monkeypatch, method, spoil, names):
    _, kernels, one_rank, *_ = suite.plan(CPU)
    checks, rig = {**kernels.checks, **one_rank.checks}, Rig(CPU, rank=0)
    torch.manual_seed(0)
    assert {checks[name](rig).status for name in names} == {"ok"}
    monkeypatch.setattr(CpuBackend, method, spoil(getattr(CpuBackend, method)))
    assert {checks[name](rig).status for name in names} == {"FAILED"}


def test_a_step_that_reads_the_wrong_earlier_sample_is_caught(monkeypatch):
    """Only overlapped steps, as on a GPU, take that path."""
    eager, rig = suite.plan(CPU)[2].checks["eager"], Rig(CPU, rank=0)
    monkeypatch.setattr(model.Runner, "is_done", lambda runner: False)
    assert eager(rig).status == "ok"
    monkeypatch.setattr(model.Runner, "_fill_placeholders", lambda runner, ids: ids.abs())
    result = eager(rig)
    assert result.status == "FAILED"
    assert "greedy tokens" in result.detail


def with_wrong_rotation(rig):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuBackend, "rope_table", no_amplitude(CpuBackend.rope_table))
        return suite.plan(rig.target)[1].checks["rotation"](rig)


def tell_pid(rig):
    return Result("ok", str(os.getpid()))


def stumble(rig):
    raise ValueError("a kernel's complaint")


def crash(rig):
    os.kill(os.getpid(), signal.SIGKILL)


def test_faults_fail_their_rows_and_the_exit_status_and_the_rest_runs(monkeypatch, capsys):
    checks = [with_wrong_rotation, stumble, crash, tell_pid]
    parts = [Part("planted", {each.__name__: each for each in checks})]
    monkeypatch.setattr(suite, "plan", lambda target: parts)
    assert check.main(["--backend", "cpu", "--quick"]) == 1
    wrong, stumbled, crashed, last = read_table(capsys.readouterr().out)
    assert wrong[1] == "FAILED"
    assert "head size 64" in wrong[2]
    assert stumbled[1:] == ("FAILED", "a kernel's complaint")
    assert crashed[1:] == ("FAILED", "rank 0 died: Killed")
    assert last[1] == "ok"
    assert not psutil.pid_exists(int(last[2]))


def hang_with_a_child(path, rig):
    path.write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    time.sleep(600)


def test_a_hang_is_ended_with_its_children(monkeypatch, tmp_path):
    checks = {"first": tell_pid, "hang": partial(hang_with_a_child, tmp_path / "pid")}
    rows = supervisor.run(CPU, [Part("planted", checks)], time.monotonic() + 500)
    worker = int(next(rows).result.detail)
    monkeypatch.setattr(supervisor, "HANG_S", 2)  # Starting may take longer.
    assert next(rows).result == Result("FAILED", "it hung: no answer within 2 s")
    assert not psutil.pid_exists(worker)
    child = Path(f"/proc/{(tmp_path / 'pid').read_text()}/cmdline")
    assert not child.exists() or not child.read_text()  # A zombie has no command line.


def test_time_is_kept_for_later_parts_and_only_a_timing_may_go_without(monkeypatch):
    monkeypatch.setattr(supervisor, "LEAST_TIME_S", 0)
    parts = [
        Part("starved", {"row": tell_pid}),
        Part("cut short", {"row": tell_pid}, reserved_s=0.3),
        Part("timings", {"row": tell_pid}, reserved_s=0.01, is_optional=True),
    ]
    rows = supervisor.run(CPU, parts, time.monotonic() + 0.2)
    assert [row.result for row in rows] == [
        Result(status, "the time ran out") for status in ("FAILED", "FAILED", "skipped")
    ]
    assert not [p for p in psutil.Process().children() if "check.worker" in " ".join(p.cmdline())]


def test_every_speed_row_runs_at_a_tiny_shape():
    rig = Rig(CPU, rank=0)
    results = {name: each(rig) for name, each in suite.speed_checks(TINY).items()}
    assert {result.status for result in results.values()} <= {"ok", "slow"}
    assert re.search(r"% of the bandwidth, aim 75%$", results["decode"].detail)
    assert re.search(r"% of the matrix rate, aim 60%$", results["prefill"].detail)
    assert re.search(r"\(5 x 20 in, 3 out\); ours is", results["batch, transformers"].detail)
    assert "ms of attention for 50 tokens on 100 cached;" in results["short turn"].detail
    assert results["decode, int4"].detail.endswith("of the bandwidth")


@pytest.mark.parametrize(("seconds", "status"), [(0.02, "ok"), (0.03, "slow")])
def test_the_share_of_the_bandwidth_is_held_to_its_aim(monkeypatch, seconds, status):
    rig, workload = Rig(CPU, rank=0), TINY.workloads["decode"]
    step_bytes = speed.bytes_per_token(
        ModelSource.random(llama.FAMILY, TINY.config, CPU.dtype), workload
    )
    rig.figures["bandwidth"] = 3 * step_bytes / 0.018
    monkeypatch.setattr(rig, "best_time_s", lambda action: seconds)
    result = speed.ours(TINY, "decode", None, rig)
    assert result.status == status
    assert f"{0.018 / seconds:.0%} of the bandwidth" in result.detail


def test_a_small_card_gets_fewer_layers_and_a_missing_peer_is_named(monkeypatch):
    rig = Rig(CPU, rank=0)
    rig.figures["free"] = speed.SPARE_BYTES + 150_000
    assert "only 1 of 2 layers" in speed.ours(TINY, "batch", None, rig).detail
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert speed.peer(TINY, "batch", rig) == Result("skipped", "transformers is not installed")


def test_the_work_is_that_of_llama_8b():
    """It has 8,030,261,248 parameters, of which embedding and head have 525,336,576 each."""
    config, short = speed.LLAMA_8B.config, speed.Workload(1, 0, 0)
    dense = ModelSource.random(llama.FAMILY, config, torch.bfloat16)
    assert speed.bytes_per_token(dense, short) == 2 * (8_030_261_248 - 525_336_576)
    kv_bytes = speed.bytes_per_token(dense, speed.Workload(1, 1, 0))
    assert kv_bytes - speed.bytes_per_token(dense, short) == 128 << 10
    int8 = dense.quantized(CHOICES["int8"])
    assert speed.bytes_per_token(int8, short) == pytest.approx(7.505e9 * 34 / 32, rel=1e-3)
    norms = 65 * 4096  # They are in no matmul.
    assert speed.flops_per_token(dense, short) == 2 * (8_030_261_248 - 2 * 525_336_576 - norms)


@pytest.mark.parametrize(("model_type", "period"), [("qwen3_moe", 1), ("qwen3_5_moe_text", 2)])
def test_every_row_of_experts_runs_at_a_tiny_shape(model_type, period):
    config = msgspec.structs.replace(tiny_config(model_type)[1], hidden_size=64)
    scale = dataclasses.replace(TINY, model_type=model_type, config=config, period=period)
    rig = Rig(CPU, rank=0)
    results = {name: each(rig) for name, each in suite.brief_checks(scale).items()}
    assert {result.status for result in results.values()} == {"ok"}
    for name in ("decode", "decode, int4"):
        assert results[name].detail.endswith("% of the bandwidth, by active weights")


def test_the_work_is_that_of_qwen3_30b_a3b():
    """It has 30,532,122,624 parameters, of which 3,353,032,704 are active, embedding included."""
    source = ModelSource.random(qwen3_moe.FAMILY, speed.QWEN3_30B_A3B.config, torch.bfloat16)
    assert sum(map(math.prod, source.whole.shapes.values())) == 30_532_122_624
    embedding, routers = 151_936 * 2048, 48 * 128 * 2048  # Routers take 4 bytes a weight.
    expected = 2 * (3_353_032_704 - embedding + routers)
    assert speed.bytes_per_token(source, speed.Workload(1, 0, 0)) == expected


@pytest.mark.parametrize(("quantize", "num_layers"), [(None, 16), ("int4", 48)])
def test_the_layers_of_qwen3_30b_a3b_that_fit_in_24_gb(quantize, num_layers):
    rig = Rig(CPU, rank=0)
    rig.figures["free"] = 23 << 30
    assert speed._fit(speed.QWEN3_30B_A3B, quantize, rig).num_hidden_layers == num_layers


@pytest.mark.parametrize(
    ("num_gpus", "layouts"),
    [
        (1, [(2, 1), (2, 2)]),
        (2, [(2, 1), (2, 2)]),
        (3, [(3, 1), (3, 3)]),
        (8, [(8, 1), (8, 2), (8, 8)]),
    ],
)
def test_the_plan_for_gpus_uses_them_all_with_graphs_and_stages(num_gpus, layouts):
    target = Target("cuda", torch.bfloat16, num_gpus, is_quick=False)
    parts = suite.plan(target)
    split = [part for part in parts if part.num_ranks > 1]
    assert [(part.num_ranks, part.num_stages) for part in split] == layouts
    assert all("NCCL" in part.title and "graphs" in part.checks for part in split)
    assert all(callable(each) for part in parts for each in part.checks.values())
    for part, is_quick in itertools.product(split, (False, True)):
        size, stages = part.num_ranks // part.num_stages, part.num_stages
        config = model.choose_config(dataclasses.replace(target, is_quick=is_quick), size, stages)
        source = ModelSource.random(qwen3.FAMILY, config, target.dtype)
        assert source.manifest(Shard(size - 1, size, stages - 1, stages)).layers


@pytest.mark.parametrize(
    ("num_gpus", "num_host_ids", "hang_s"), [(0, 0, 90), (1, 2, 40), (2, 0, 90)]
)
def test_ranks_on_one_gpu_pass_for_two_machines_and_get_less_time(
    monkeypatch, num_gpus, num_host_ids, hang_s
):
    monkeypatch.setattr(supervisor, "Worker", Mock(side_effect=lambda rank, _: Mock(rank=rank)))
    monkeypatch.setattr(supervisor, "wait", lambda *_: [])
    target = Target("cuda", torch.bfloat16, num_gpus, is_quick=True)
    part = Part("planted", {"row": tell_pid}, num_ranks=2)
    (row,) = supervisor.run(target, [part], time.monotonic() + 500)
    assert row.result.detail == f"it hung: no answer within {hang_s} s"
    environments = [call.args[1] for call in supervisor.Worker.call_args_list]
    assert [each["RANK"] for each in environments] == ["0", "1"]
    sharing = [each for each in environments if "NCCL_HOSTID" in each]
    assert len({each["NCCL_HOSTID"] for each in sharing}) == num_host_ids
    assert all(each["NCCL_SOCKET_IFNAME"] == "lo" for each in sharing)


CALL = {"function": {"name": "forecast", "arguments": '{"city": "Rome", "hourly": true}'}}


@pytest.mark.parametrize(
    ("row", "reply"),
    [
        (server.stream, 'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'),
        (server.crowd, json.dumps({"tokens": [7] * 16})),
        (server.tools, json.dumps({"choices": [{"message": {"content": "Hello"}}]})),
        (server.tools, json.dumps({"choices": [{"message": {"tool_calls": [CALL]}}]})),
        (server.schema, json.dumps({"choices": [{"message": {"content": '{"city": "Oslo"'}}]})),
    ],
)
def test_a_wrong_reply_over_http_fails_its_row(row, reply):
    rig, wrong = Rig(CPU, rank=0), object.__new__(server.Server)
    wrong.source, wrong.request = server.served_model(CPU, 1), lambda *_: reply
    rig.hold("server", lambda: wrong)
    assert row(rig).status == "FAILED"


def test_help_needs_no_torch_and_a_bad_flag_gets_one_line():
    code = "import sys; sys.modules['torch'] = None; from llama_serve.cli import main; main()"
    text = subprocess.check_output([sys.executable, "-c", code, "check", "--help"], text=True)
    assert "--backend" in text
    with pytest.raises(FatalError, match=r"--dtype.*int3"):
        check.main(["--dtype", "int3"])
