"""A batch's masks are those that llguidance gives each matcher alone, on any number of cores."""

import random
from functools import cache

import numpy as np
import psutil
import pytest
from llguidance import LLMatcher, LLParserLimits

from llama_serve.engine.sampling import masks
from llama_serve.engine.sampling.grammar import Matcher
from llama_serve.engine.sampling.masks import PendingMask, compute_masks
from llama_serve.text.grammar.compile import from_json_schema
from llama_serve.text.load import read_model_text
from tests.support import forks
from tests.support.random_walk import Walker


@pytest.fixture(scope="module")
def vocabulary(smollm):
    return Walker(read_model_text(smollm)).vocabulary


@pytest.fixture(params=[1, 3], ids="{} cores".format)
def _cores(request, monkeypatch):
    monkeypatch.setattr(masks, "MIN_SHARED_MASKS", 2)
    monkeypatch.setattr(masks, "usable_cores", lambda: request.param)
    monkeypatch.setattr(masks, "_start_threads", cache(masks._start_threads.__wrapped__))


def list_tokens(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def records(key):
    """The key is forced text, for which llguidance calls back into our tokenizer."""
    member = {key: {"type": "string", "maxLength": 9}}
    record = {"properties": member, "required": [key], "additionalProperties": False}
    schema = {"type": "array", "items": record | {"type": "object"}, "minItems": 99}
    return from_json_schema(schema, "f")


@pytest.mark.usefixtures("_cores")
def test_each_row_gets_its_own_grammars_mask_with_and_without_a_draft(vocabulary):
    rng, grammars = random.Random(0), [*map(records, ["first name", "größe", "id"])]
    ours = [Matcher(vocabulary, grammar) for grammar in grammars]
    alone = [LLMatcher(vocabulary, grammar) for grammar in grammars]
    for _ in range(20):
        asked, expected, tokens = [np.array([5], np.int32)], [[0, 2]], []
        for matcher, truth in zip(ours, alone, strict=True):
            expected.append(list_tokens(truth.compute_bitmask()))
            tokens.append(rng.choice(expected[-1]))
            truth.consume_token(tokens[-1])
            expected.append(list_tokens(truth.compute_bitmask()))
            asked += matcher.allowed([]), matcher.allowed(tokens[-1:])
        assert [*map(list_tokens, compute_masks(asked))] == expected
        for matcher, token in zip(ours, tokens, strict=True):
            matcher.accept(token)


@pytest.mark.usefixtures("_cores")
def test_a_grammar_that_fails_bans_every_token_of_its_own_row_alone(vocabulary):
    sound, broken, *others = (Matcher(vocabulary, records("id")) for _ in range(4))
    broken.accept(vocabulary.tokenize_str("x")[0])
    limits = LLParserLimits(step_max_items=3)
    costly = LLMatcher(vocabulary, "start: a+\na: /./", log_level=0, limits=limits)
    assert not costly.is_error()  # It fails only in the computing.
    asked = [matcher.allowed([]) for matcher in (sound, broken, *others)]
    asked.append(PendingMask(costly, asked[0].num_words))
    assert [mask.any() for mask in compute_masks(asked)] == [True, False, True, True, False]


def count_address_space_of_two_threads(stack_bytes):
    masks.usable_cores, masks.STACK_BYTES = lambda: 2, stack_bytes
    before = psutil.Process().memory_info().vms
    masks._start_threads()
    return psutil.Process().memory_info().vms - before


def test_llguidance_gives_its_threads_the_stack_that_we_ask_for():
    with forks.helper() as fresh:  # llguidance reads the size only once.
        assert fresh.submit(count_address_space_of_two_threads, 2**29).result() >= 2 * 2**29
