"""Shares by memory, --tensor_split and `llama-serve plan`, on models of real shapes."""

import json
import re
from unittest import mock

import pytest
import torch

from llama_serve import plan
from llama_serve.command_line import parse_flags
from llama_serve.config.settings import Settings
from llama_serve.engine.cache.sizing import CacheCost, StateCost
from llama_serve.engine.startup import loading, memory, placement, shares
from llama_serve.engine.startup.capacity import count_least_state_bytes
from llama_serve.engine.startup.discover import FoundModel
from llama_serve.engine.startup.fit import announce_weights
from llama_serve.engine.startup.memory import GpuMemory, Room
from llama_serve.errors import FatalError
from llama_serve.models.registry import open_model
from tests.models.on_shares import agree_on_cpu_shares, agree_on_shares
from tests.support import drive, forks, real_shapes
from tests.unit.engine.test_preview import hub, publish_folder, publish_gguf  # noqa: F401

GIB = 2**30
RTX_3090, RTX_3060 = 24_080 * 2**20, 12_040 * 2**20  # about what CUDA finds
CPUS = [Room(GIB, GIB)] * 3


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("hollow")


@pytest.fixture(scope="module")
def llama_70b(root):
    return real_shapes.write_llama_70b_q4_k_m(root / "70b.gguf")


@pytest.fixture(scope="module")
def qwen3_32b(root):
    return real_shapes.write_qwen3_32b_q8_0(root / "32b.gguf")


@pytest.fixture(scope="module")
def qwen3_14b(root):
    return real_shapes.write_config(root / "14b", "qwen3", real_shapes.QWEN3_14B)


@pytest.fixture
def run(capsys):
    def run(model, flags, status=0):
        assert plan.main(["--model", str(model), *flags.split()]) == status
        return capsys.readouterr().out

    return run


def count_tokens(printed):
    return int(re.search(r"KV cache of (\d+) tokens", printed)[1])


def list_rows(printed):
    """Return each rank's share in percent, and its sizes in GiB."""
    rows = re.findall(r"(?m)^ +(\d+) +([\d.]+)% +\d+-\d+(.*)", printed)
    return {
        int(rank): [float(share), *map(float, re.findall(r"([\d.]+) GiB", sizes))]
        for rank, share, sizes in rows
    }


def test_a_context_beyond_the_trained_one_is_remarked_on(run, qwen3_14b):
    assert "beyond" not in run(qwen3_14b, "--cards 80 -c 40960")
    assert "beyond the model's 40960 tokens" in run(qwen3_14b, "--cards 80 -c 40961")


@pytest.mark.parametrize("flags", ["", "--pipeline 3"])
def test_qwen3_32b_in_q8_0_fits_two_large_cards_and_a_small_one(run, qwen3_32b, flags):
    printed = run(qwen3_32b, f"--cards 24,24,12 {flags}")
    assert "context 40960" in printed
    _, weights, caches, totals = zip(*list_rows(printed).values(), strict=True)
    assert sum(weights) == pytest.approx(qwen3_32b.stat().st_size / GIB, rel=0.01)
    # 64 layers, keys and values, 8 heads of 128, bf16
    assert sum(caches) == pytest.approx(count_tokens(printed) * 2**18 / GIB, rel=0.01)
    for total, card in zip(totals, (RTX_3090, RTX_3090, RTX_3060), strict=True):
        assert 0.96 < total * GIB / (0.9 * card - memory.GPU_STEP_BYTES) < 1.01


def test_a_small_third_card_adds_to_qwen3_14bs_kv_cache(run, qwen3_14b):
    two, three = (count_tokens(run(qwen3_14b, f"--cards {cards}")) for cards in ("2x24", "2x24,12"))
    assert three > max(91_000, 1.7 * two)


def test_llama_70b_in_q4_k_m_fits_two_cards_unless_a_flag_holds_memory_back(run, llama_70b):
    assert round(llama_70b.stat().st_size / GIB, 1) == 39.6
    assert "context 4096" in run(llama_70b, "--cards 2x24")
    assert "context 5500" in run(llama_70b, "--cards 2x24 -c 5500")
    printed = run(llama_70b, "--cards 2x24 --memory_fraction 0.9", status=1)
    assert "a higher --memory_fraction" in printed


def test_a_start_takes_llama_70b_on_such_a_card_too(llama_70b, monkeypatch):
    monkeypatch.setattr(memory, "read_gpu_memory", lambda _: GpuMemory.when_idle(RTX_3090))
    monkeypatch.setattr(type(drive.ALONE), "shard", shares.list_shards((1, 1), 1)[0])
    source, ops = open_model(llama_70b), drive.make_backend("reference", torch.bfloat16)
    assert round(announce_weights(Settings(max_seq_len=4096), source, ops) / GIB, 1) == 20.3


def test_cards_that_are_nearly_alike_keep_equal_shares(run, qwen3_14b):
    assert [row[0] for row in list_rows(run(qwen3_14b, "--cards 24,23.3")).values()] == [50, 50]
    assert list_rows(run(qwen3_14b, "--cards 24,20"))[0][0] > 53


@pytest.mark.parametrize(("cards", "small"), [("24,24,3", 2), ("3,24,24", 0)])
def test_a_card_that_would_only_hurt_is_left_out(run, qwen3_14b, cards, small):
    printed = run(qwen3_14b, f"--cards {cards}")
    assert f"rank {small} is left out" in printed
    assert set(list_rows(printed)) == {0, 1, 2} - {small}
    assert count_tokens(printed) == count_tokens(run(qwen3_14b, "--cards 24,24"))


@pytest.mark.parametrize(
    ("model", "flags"), [("qwen3_14b", "--cards 24"), ("llama_70b", "--cards 2x24 -c 8192")]
)
def test_each_change_that_it_suggests_works(run, request, model, flags):
    path = request.getfixturevalue(model)
    cures = re.findall(r"(?m)^  (--.*), which gives a context of (\d+)", run(path, flags, status=1))
    assert cures
    for cure, context in cures:
        assert f"context {context}," in run(path, f"{flags} {cure}")


def test_it_names_the_fewest_layers_of_experts_to_move(run, tmp_path):
    values = real_shapes.QWEN3_14B | {"num_hidden_layers": 12, "moe_intermediate_size": 17_408}
    values |= {"num_experts": 4, "num_experts_per_tok": 2}
    folder = real_shapes.write_config(tmp_path / "moe", "qwen3_moe", values)
    count = int(re.search(r"--n_cpu_moe (\d+)", run(folder, "--cards 16 -c 9999", status=1))[1])
    assert "host experts" in run(folder, f"--cards 16 -c 9999 --n_cpu_moe {count}")
    run(folder, f"--cards 16 -c 9999 --n_cpu_moe {count - 1}", status=1)


@pytest.fixture
def plan_tables(tmp_path, capsys):
    def plan_tables(cards, tables, status=0):
        (tmp_path / "team.json").write_text(json.dumps({"models": tables}))
        assert plan.main(["--cards", cards, "--config", str(tmp_path / "team.json")]) == status
        return dict(
            zip(tables, map(list_rows, capsys.readouterr().out.split("\n\n")), strict=False)
        )

    return plan_tables


@pytest.mark.parametrize("order", [("code", "chat"), ("chat", "code")])
def test_a_model_takes_more_of_the_card_that_another_leaves_free(qwen3_14b, plan_tables, order):
    table = {"model": str(qwen3_14b)}
    tables = {"code": table | {"tensor_split": [0, 1]}, "chat": table}
    rows = plan_tables("80,80", {name: tables[name] for name in order})
    code, chat = rows["code"], rows["chat"]
    assert list(code) == [1]
    assert chat[0][0] > 55
    assert 65 < code[1][-1] + chat[1][-1] < 0.9 * 80


def test_shares_leave_room_for_another_models_context(qwen3_14b, plan_tables):
    """The first model's weights and cache leave under 5 GiB of its card."""
    table = {"model": str(qwen3_14b)}
    code = table | {"tensor_split": [0, 1], "kv_cache_tokens": 290_000}
    assert plan_tables("80,80", {"code": code, "chat": table})["chat"][0][0] > 85


def test_a_model_after_one_that_overfills_the_card_is_reported(qwen3_14b, plan_tables):
    plan_tables("24", {name: {"model": str(qwen3_14b)} for name in "ab"}, status=1)


def test_a_start_reads_first_the_models_whose_shares_are_given(tiny, monkeypatch):
    def choose_shares(settings, source, rooms, *_):
        seen.append((settings.alias, GIB - rooms[0].most))
        return shares.Choice((1,))

    monkeypatch.setattr(shares, "choose_shares", choose_shares)
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: GIB)
    seen, flags = [], {"backend": "reference", "kv_cache_tokens": 160}
    both = Settings(alias="free", **flags), Settings(alias="given", tensor_split="1", **flags)
    found = [FoundModel(each.alias, tiny, each, open_model(tiny)) for each in both]
    free, given = loading.read_together(found, drive.ALONE, mock.Mock(), memory.NO_NEIGHBOURS)
    assert (free.name, given.name) == ("free", "given")
    assert seen == [("given", 0), ("free", 10 * sum(given.model.cache.block_bytes()))]


def test_a_rank_outside_a_recurrent_model_sets_nothing_aside_for_its_state():
    outside, inside = (CacheCost((None,), (size,), StateCost(size, 0)) for size in (0, 1))
    settings = Settings(state_cache_mib=1024)
    assert [count_least_state_bytes(settings, c) for c in (outside, inside)] == [0, GIB]


def test_rank_0_takes_a_smaller_share_beside_a_draft_model(run, qwen3_14b, tmp_path):
    values = real_shapes.QWEN3_14B | {"num_hidden_layers": 4}
    flags = f"--cards 2x24 -md {real_shapes.write_config(tmp_path / 'small', 'qwen3', values)}"
    printed, equal = run(qwen3_14b, flags), run(qwen3_14b, f"{flags} -ts 1,1")
    assert re.search(r"draft model takes 5\.\d GiB more on rank 0", printed)
    assert list_rows(printed)[0][0] < 45
    assert count_tokens(printed) > 1.5 * count_tokens(equal)


def test_a_draft_model_that_does_not_fit_changes_no_shares(run, qwen3_14b):
    printed = run(qwen3_14b, f"--cards 2x24 -md {qwen3_14b}")
    assert "without its draft model" in printed
    assert list_rows(printed) == list_rows(run(qwen3_14b, "--cards 2x24"))
    assert "no room for --draft_model" in run(
        qwen3_14b, f"--cards 24,20 --draft_model {qwen3_14b}", 1
    )


@pytest.mark.parametrize("cards", ["", "24,", "0", "0x24", "lots", "24;12", "24576"])
def test_bad_card_sizes_are_refused(cards):
    with pytest.raises(FatalError, match="bad --cards: give sizes in GB, from 1 to 9999"):
        plan.main(["--cards", cards])


def test_it_says_so_if_no_model_would_run_here(run):
    assert "nothing to plan" in run("remote", "--upstreams http://127.0.0.1:1")


@pytest.mark.slow
@pytest.mark.parametrize("is_gguf", [True, False])
def test_no_weights_are_downloaded(run, hub, tiny, tmp_path, is_gguf):  # noqa: F811
    if is_gguf:
        publish_gguf(hub, tmp_path / "own")
    else:
        publish_folder(hub, tiny)
    remote = run("org/repo", "--cards 2x2.6")
    assert not [name for name in hub.events if name.endswith((".gguf", ".safetensors"))]
    local = run(tmp_path / "own/model.gguf" if is_gguf else tiny, "--cards 2x2.6")
    assert remote.splitlines()[1:] == local.splitlines()[1:]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("3,3,1", (3, 3, 1)), ("0.5/0/.25", (0.5, 0, 0.25)), ("8", (8, 0, 0)), ("1,2,3,0", (1, 2, 3))],
)
def test_tensor_split_is_read_as_llama_server_reads_it(monkeypatch, text, expected):
    monkeypatch.setenv("LLAMA_ARG_TENSOR_SPLIT", text)
    assert shares.choose_shares(parse_flags([]), None, CPUS) == shares.Choice(expected)


@pytest.mark.parametrize(
    ("text", "pipeline", "advice"),
    [
        *((text, 1, "as in 3,3,1") for text in ("", "0,0,0", "1,-1,1", "nan", "1e999", "a,b", "٣")),
        ("1,1,1,1", 1, "--ranks 4"),
        ("1,1", 3, "with --pipeline every rank needs a share"),
    ],
)
def test_an_unusable_tensor_split_is_dropped_with_a_warning(text, pipeline, advice):
    choice = shares.choose_shares(Settings(tensor_split=text, pipeline=pipeline), None, CPUS)
    assert choice.shares == (1, 1, 1)
    assert advice in choice.warning


def test_so_is_one_under_which_the_model_does_not_fit(run, qwen3_14b):
    printed = run(qwen3_14b, "--cards 24,24 -ts 1,0")
    assert "ignoring --tensor_split: the model does not fit that way, but does with 1,1" in printed
    assert list_rows(run(qwen3_14b, "--cards 24,24 -ts 3,2"))[0][0] == 60


@pytest.mark.slow
def test_so_is_one_that_overfills_one_of_several_machines(qwen3_32b):
    """Each rank has 24 GiB for 32 GiB of weights. On one machine, the ranks pool their memory."""
    cases = [(1, "9,1", None), (1, "3,2", None), (1, "3,2", 20_000), (2, "9,1", None)]
    chosen = forks.on_ranks(2, agree_on_cpu_shares, qwen3_32b, 24 * GIB, cases)
    assert chosen == [(1, 1), (3, 2), (1, 1), (9, 1)]


def test_a_small_first_card_does_not_send_a_model_to_transformers(qwen3_32b, monkeypatch):
    cards = [type("Card", (), {"total_memory": size}) for size in (RTX_3060, RTX_3090, RTX_3090)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    source, ranks = open_model(qwen3_32b), placement.Ranks(None, None)
    placement._require_memory(source, Settings(max_seq_len=32_768), ranks)
    with pytest.raises(FatalError, match="too little memory"):
        placement._require_memory(source, Settings(max_seq_len=99_999), ranks)


@pytest.mark.slow
def test_ranks_that_each_see_one_card_agree_on_the_shares(qwen3_32b):
    first, small, last = forks.on_ranks(
        3, agree_on_shares, qwen3_32b, (RTX_3090, RTX_3060, RTX_3090)
    )
    assert {len(set(views)) for views in (first, small, last)} == {1}
    assert 2 * small[0] < first[0] == pytest.approx(last[0], rel=0.03)
