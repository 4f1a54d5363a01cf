"""Splitting heads, weights and layers over ranks and stages, and the Step's encoding."""

from dataclasses import replace
from itertools import combinations
from random import Random

import numpy as np
import pytest
import torch
from safetensors import safe_open

from llama_serve.errors import FatalError
from llama_serve.models.registry import open_model
from llama_serve.parallel import step
from llama_serve.parallel.sharding import Shard, split, split_heads, split_layers


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads"), [(9, 3), (32, 8), (28, 4), (7, 1), (40, 40)]
)
def test_every_query_head_is_on_one_rank_with_its_kv_head(num_heads, num_kv_heads):
    group = num_heads // num_kv_heads
    for num_ranks in range(1, num_heads + 1):
        shares = split_heads(num_heads, num_kv_heads, num_ranks)
        assert len(shares) == num_ranks
        assert [head for share in shares for head in share.query] == list(range(num_heads))
        for share in shares:
            per_kv = len(share.query) // len(share.kv)
            assert per_kv > 0
            assert [q // group for q in share.query] == [k for k in share.kv for _ in range(per_kv)]
    with pytest.raises(FatalError, match=f"outnumber the model's {num_heads} query heads"):
        split_heads(num_heads, num_kv_heads, num_heads + 1)


@pytest.mark.parametrize("count", [7, 100, 150, 32_016])
@pytest.mark.parametrize("num_parts", [1, 2, 3, 7])
def test_split_leaves_no_gap_and_no_empty_part(count, num_parts):
    parts = split(count, num_parts, unit=32)
    assert [i for part in parts for i in part] == list(range(count))
    assert len(parts) == num_parts
    assert all(parts)


def count_weight_bytes(source, shard):
    return source.manifest(shard).weight_bytes(source.checkpoint.format_of, torch.bfloat16)


@pytest.mark.parametrize("num_ranks", [2, 3, 4, 6])
def test_memory_is_even_although_heads_are_not(smollm, num_ranks):
    source = open_model(smollm)
    whole = count_weight_bytes(source, Shard(0, 1))
    with safe_open(smollm / "model.safetensors", "pt") as file:
        shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
    assert whole == 2 * sum(np.prod(shape) for shape in shapes if len(shape) == 2)
    for rank in range(num_ranks):
        share = count_weight_bytes(source, Shard(rank, num_ranks))
        assert share == pytest.approx(whole / num_ranks, rel=0.06)


@pytest.mark.parametrize("head_cost", [0, 2.5, 8, 100])
@pytest.mark.parametrize(("num_layers", "num_stages"), [(1, 1), (3, 3), (7, 2), (11, 3), (12, 4)])
def test_no_other_cut_makes_the_slowest_stage_quicker(num_layers, num_stages, head_cost):
    def slowest(edges):
        first, *later = np.diff([0, *edges, num_layers])
        return max([first + head_cost, *later])

    stages = split_layers(num_layers, num_stages, head_cost)
    assert [layer for stage in stages for layer in stage] == list(range(num_layers))
    assert len(stages) == num_stages
    assert all(stages)
    best = min(map(slowest, combinations(range(1, num_layers), num_stages - 1)))
    assert slowest([stage.start for stage in stages[1:]]) == best


@pytest.mark.parametrize("num_stages", [2, 3])
def test_stages_hold_each_weight_once_and_about_as_much_as_each_other(smollm, num_stages):
    source = open_model(smollm)
    shards = [Shard(0, 1), *(Shard(0, 1, stage, num_stages) for stage in range(num_stages))]
    whole, *shares = (count_weight_bytes(source, shard) for shard in shards)
    assert sum(shares) == whole
    assert max(shares) < 1.04 * whole / num_stages


def list_shards(shares, num_stages=1):
    size = len(shares) // num_stages
    return [Shard(i % size, size, i // size, num_stages, shares) for i in range(len(shares))]


def describe(shard, layer):
    heads = shard.heads(layer, 24, 2), shard.heads(layer, 24, 8), shard.key_heads(layer, 16, 2)
    return *heads, shard.ffn(layer, 1536), shard.vocabularies(701), shard.layers(30, 2.5)


@pytest.mark.parametrize(("num_ranks", "num_stages"), [(3, 1), (5, 1), (6, 2)])
def test_equal_shares_give_the_shards_that_no_shares_give(num_ranks, num_stages):
    for shard in list_shards((0.7,) * num_ranks, num_stages):
        for layer in range(7):
            assert describe(shard, layer) == describe(replace(shard, shares=()), layer)


def test_any_shares_leave_no_gap_no_overlap_and_no_rank_empty():
    random = Random(0)
    for layer in range(400):
        shares = tuple(
            random.choice([1e-6, 1, 1, 2, 3.3, 1e6]) for _ in range(random.randint(2, 6))
        )
        shards, count = list_shards(shares), random.choice([6, 7, 150, 768, 1000])
        num_kv_heads, group = random.choice([(1, 6), (2, 4), (3, 3), (8, 5), (6, 1)])
        heads = [shard.heads(layer, num_kv_heads * group, num_kv_heads) for shard in shards]
        for parts, total in [
            ([each.query for each in heads], num_kv_heads * group),
            ([shard.ffn(layer, count) for shard in shards], count),
            ([shard.key_heads(layer, 6, 2) for shard in shards], 6),
            (shards[0].vocabularies(count), count),
        ]:
            assert all(parts), shares
            assert sorted(i for part in parts for i in part) == list(range(total)), shares
        assert all({q // group for q in each.query} == {*each.kv} for each in heads)


@pytest.mark.parametrize("stride", [1, 4, 6])  # In some models only every nth layer attends.
def test_over_the_layers_whole_kv_heads_average_to_the_shares(stride):
    layers = range(stride - 1, 16 * stride, stride)
    for shard, share in zip(list_shards((3, 3, 1)), (3, 3, 1), strict=True):
        count = sum(len(shard.heads(layer, 64, 8).kv) for layer in layers)
        assert count == pytest.approx(16 * 8 * share / 7, abs=2)


@pytest.mark.parametrize(("shares", "num_stages"), [((5, 4), 1), ((3, 1), 2), ((4, 3, 2, 2), 2)])
def test_memory_follows_the_shares(smollm, shares, num_stages):
    source = open_model(smollm)
    whole = count_weight_bytes(source, Shard(0, 1))
    for shard, share in zip(list_shards(shares, num_stages), shares, strict=True):
        expected = whole * share / sum(shares)
        assert count_weight_bytes(source, shard) == pytest.approx(expected, rel=0.06)


def test_steps_and_commands_survive_encoding():
    sent = step.Step.of([[5, 6, 7], [-2]], [30, 9], [[4, 2, 8], [1]], logit_rows=[], model=3)
    data = step.encode(sent)
    assert step.encoded_size(data[: step.HEADER_SIZE]) == len(data)
    assert {name: np.array(value).tolist() for name, value in vars(step.decode(data)).items()} == {
        "token_ids": [5, 6, 7, -2],
        "positions": [30, 31, 32, 9],
        "token_starts": [0, 3, 4],
        "block_tables": [4, 2, 8, 1],
        "table_starts": [0, 3, 4],
        "logit_rows": [],
        "rope_variants": [],
        "rope_shifts": [],
        "lookaheads": [],
        "image_tokens": [],
        "image_rows": [],
        "states": [],
        "state_plan": [],
        "mtp_plan": [],
        "model": 3,
    }
    assert step.decode(step.encode(step.Command.STOP)) is step.Command.STOP
