"""The sampler's distributions and penalties, against transformers' logits processors."""

import math
import random
from collections import Counter
from types import SimpleNamespace

import llguidance.numpy
import numpy as np
import pytest
import torch
import transformers

from llama_serve.backends.transfer import Upload
from llama_serve.engine.request import Request, Row
from llama_serve.engine.sampling.sampler import Sampler
from llama_serve.ipc.messages import DryBreakers, Job, Sampling
from tests.support import drive

LOGITS = torch.randn(37, generator=torch.Generator().manual_seed(0)) * 1.5


@pytest.fixture(scope="module", params=drive.BACKENDS)
def ops(request):
    return drive.make_backend(request.param)


def sample(ops, logits, requests):
    upload = Upload()
    sampler = Sampler([Row(request) for request in requests], logits.shape[1], upload)
    upload.send(logits.device)
    return sampler.sample(ops, logits)


def request_with(prompt=(0,), reply=(), **sampling):
    request = Request(Job(0, list(prompt), 99, Sampling(**sampling)))
    request.tokens += reply
    request.reply_counts = Counter(reply)
    return request


def transformers_probabilities(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, typical_p=None):
    scores = LOGITS[None]
    for stage in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(LOGITS)),
        *([transformers.TypicalLogitsWarper(typical_p)] if typical_p else []),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = stage(None, scores)
    return scores[0].softmax(dim=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 1},
        {"top_k": 5},
        {"top_k": 500, "temperature": 3.0},
        {"top_p": 0.7},
        {"top_p": 0.0},
        {"min_p": 0.2},
        {"min_p": 1.0},
        {"temperature": 2.0, "top_k": 12, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_tokens_are_drawn_with_transformers_probabilities(ops, settings, varied):
    count = 6000
    requests = [request_with(seed=i * (varied == "seed"), **settings) for i in range(count)]
    for i, request in enumerate(requests):
        request.num_in_flight = 1 + i * (varied == "position")
    tokens = sample(ops, LOGITS.repeat(count, 1), requests)
    expected = transformers_probabilities(**settings) * count
    deviation = (tokens.bincount(minlength=len(LOGITS)) - expected).abs()
    assert (deviation <= 4.5 * expected.sqrt() + (expected > 0)).all()


def test_the_back_ends_choose_alike_in_a_mixed_batch_over_a_large_vocabulary():
    requests = [
        request_with(temperature=temperature, top_k=top_k, top_p=top_p, seed=2**64 - 1 - top_k)
        for temperature in (0, 1e-30, 0.7, 1.5)
        for top_k in (0, 40, 3000)
        for top_p in (0.3, 0.95, 1)
    ]
    logits = torch.randn(len(requests), 50_003, generator=torch.Generator().manual_seed(1)) * 3
    ours, theirs = (sample(drive.make_backend(b), logits.clone(), requests) for b in drive.BACKENDS)
    assert ours.tolist() == theirs.tolist()
    assert ours[:18].tolist() == logits[:18].argmax(dim=1).tolist()


class Logits:
    """A back end that returns the processed logits instead of sampling from them."""

    def sample(self, logits, draws, uploaded):
        return logits


@pytest.mark.parametrize(("last_n", "seen"), [(-1, [1, 2, 3, 3, 4]), (2, [3, 4]), (0, [])])
def test_repeat_penalty_matches_transformers_over_the_last_tokens(last_n, seen):
    request = request_with([1, 2], [3, 3, 4], repeat_penalty=1.7, repeat_last_n=last_n)
    penalty = transformers.RepetitionPenaltyLogitsProcessor(1.7)
    expected = penalty(torch.tensor([seen], dtype=torch.int64), LOGITS[None])
    torch.testing.assert_close(sample(Logits(), LOGITS[None].clone(), [request]), expected)


def test_bias_and_count_penalties_change_only_their_own_row():
    request = request_with(
        [1], [3, 3, 4], frequency_penalty=0.5, presence_penalty=2, logit_bias={0: 7, 3: 1}
    )
    logits = sample(Logits(), torch.zeros(2, 5), [request_with([1], [2]), request])
    assert logits.tolist() == [[0] * 5, [7, 0, 0, 1 - 2 * 0.5 - 2, -0.5 - 2]]


def test_a_mask_is_read_as_llguidance_reads_it_and_changes_only_its_own_row(ops):
    masks = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 3), np.int32)  # a word to spare
    first, second = (SimpleNamespace(allowed=lambda _, mask=mask: mask) for mask in masks)
    requests = [Request(Job(0, [0], 99, Sampling()), each) for each in (None, first, None, second)]
    sampler = Sampler([*map(Row, requests)], len(LOGITS), upload := Upload())
    upload.send(LOGITS.device)
    expected = LOGITS.repeat(4, 1).numpy()
    llguidance.numpy.apply_token_bitmask_inplace(expected[1::2], masks)
    assert sampler.adjust(ops, LOGITS.repeat(4, 1)).tolist() == expected.tolist()


@pytest.mark.parametrize("temperature", [0, 1, 1e6])
def test_banned_tokens_are_never_drawn_and_bad_logits_give_no_token(ops, temperature):
    logits = LOGITS.repeat(4, 1)
    logits[1, 20], logits[2, 36], logits[3] = math.nan, math.inf, -math.inf
    bans = {token: -math.inf for token in range(len(LOGITS)) if token != 9}
    requests = [request_with(temperature=temperature, logit_bias=b) for b in (bans, {}, {}, {})]
    assert sample(ops, logits, requests).tolist() == [9, -1, -1, -1]


def kept(probabilities=None, seed=0, **sampling):
    """The tokens that can still be drawn."""
    logits = LOGITS if probabilities is None else torch.tensor(probabilities).log()
    row = sample(Logits(), logits[None].clone(), [request_with(seed=seed, **sampling)])[0]
    return row.isfinite().nonzero().flatten().tolist()


@pytest.mark.parametrize("typical_p", [0.01, 0.3, 0.9])
@pytest.mark.parametrize(
    "others", [{}, {"temperature": 2.0, "top_k": 20, "top_p": 0.8, "min_p": 0.2}]
)
def test_typical_sampling_keeps_what_transformers_keeps(typical_p, others):
    expected = transformers_probabilities(typical_p=typical_p, **others)
    assert kept(typical_p=typical_p, **others) == expected.nonzero().flatten().tolist()


@pytest.mark.parametrize("temperature", [0, 0.1, 50])
def test_top_n_sigma_is_the_same_at_any_temperature(temperature):
    is_near = LOGITS.max() - LOGITS <= 1.5 * LOGITS.std(correction=0)
    assert kept(top_n_sigma=1.5, temperature=temperature) == is_near.nonzero().flatten().tolist()


def test_xtc_sometimes_drops_all_likely_tokens_but_the_least_likely():
    probabilities = [0.2, 0.05, 0.45, 0.3]
    outcomes = Counter(str(kept(probabilities, seed, xtc_probability=0.25)) for seed in range(400))
    assert outcomes.keys() == {"[0, 1]", "[0, 1, 2, 3]"}
    assert 70 < outcomes["[0, 1]"] < 130
    assert kept(probabilities, xtc_probability=1, xtc_threshold=0.4) == [0, 1, 2, 3]


def naive_dry(tokens, breaker, allowed):
    """For each token, the longest repeat that it would extend."""
    lengths = {}
    for end, follower in enumerate(tokens):
        for length in range(max(allowed, 1), end + 1):
            if tokens[end - length : end] == tokens[-length:] and breaker not in (
                *tokens[-length:],
                follower,
            ):
                lengths[follower] = max(length, lengths.get(follower, 0))
    return [-0.8 * 1.5 ** (lengths[t] - allowed) if t in lengths else 0.0 for t in range(4)]


def test_dry_penalizes_as_its_definition_says():
    rng, num_penalized = random.Random(0), 0
    for _ in range(300):
        tokens = rng.choices(range(4), [6, 6, 1, 1], k=rng.randrange(1, 40))
        last_n, allowed = rng.choice([-1, 9]), rng.randrange(1, 4)
        s = Sampling(
            dry_multiplier=0.8, dry_base=1.5, dry_allowed_length=allowed, dry_penalty_last_n=last_n
        )
        request = Request(Job(0, tokens, 9, s, dry_breakers=DryBreakers(b"\x08", [])))
        expected = naive_dry(tokens[-9:] if last_n > 0 else tokens, 3, allowed)
        assert sample(Logits(), torch.zeros(1, 4), [request])[0].tolist() == pytest.approx(expected)
        num_penalized += any(expected)
    assert num_penalized > 100


@pytest.mark.parametrize(("reply", "is_banned"), [([], True), ([1], True), ([1, 1], False)])
def test_stop_tokens_are_banned_below_min_tokens(reply, is_banned):
    request = Request(Job(0, [0], 9, Sampling(), frozenset({2}), min_tokens=2))
    request.tokens += reply
    logits = sample(Logits(), torch.zeros(1, 3), [request])
    assert logits.isinf().tolist() == [[False, False, is_banned]]
