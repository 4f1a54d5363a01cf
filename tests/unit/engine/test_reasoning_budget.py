"""A reasoning budget closes the thought, alone and under a grammar, with and without drafts."""

import numpy as np
import pytest

from llama_serve.engine.sampling.grammar import GrammarCompiler
from llama_serve.engine.sampling.masks import compute_masks
from llama_serve.ipc.messages import Job, ReasoningBudget
from llama_serve.text.load import read_model_text
from llama_serve.text.tools.grammar import reply_grammar
from llama_serve.text.tools.parser import ReplyForm
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def text(smollm):
    return read_model_text(smollm)


@pytest.fixture(scope="module")
def make(text):
    compiler = GrammarCompiler(text, text.tokenizer.size)

    def make(max_tokens, start="<think>", grammar=""):
        budget = ReasoningBudget(max_tokens, start, "</think>", text.tokenizer.encode("</think>"))
        compiler.add(Job(0, [1], 99, grammar=grammar, reasoning_budget=budget))
        found = []
        wait_until(lambda: found.extend(compiler.take_finished()) or found)
        return found[0][1]

    return make


def list_allowed(constraint, draft=()):
    (mask,) = compute_masks([constraint.allowed(draft)])
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def run(text, constraint, *wishes):
    """The model says its wishes, but for the tokens that it is forced to. Those end a wish."""
    reply = []
    for wish in map(text.tokenizer.encode, wishes):
        while len(allowed := list_allowed(constraint)) == 1 or wish:
            is_forced = len(allowed) == 1
            reply.append(int(allowed[0]) if is_forced else wish.pop(0))
            wish = [] if is_forced else wish
            constraint.accept(reply[-1])
    assert not constraint.error
    return text.tokenizer.decode(reply)


@pytest.mark.parametrize(
    ("max_tokens", "start", "wish", "expected"),
    [
        (3, "<think>", "\n<think> a b c d e", "\n<think> a b c</think>"),
        (0, "<think>", "<think> a b", "<think></think>"),
        (2, "", " a b c", " a b</think>"),
        (1, "", "🦙 b c", "🦙</think>"),  # It takes several tokens.
        (9, "<think>", "<think> a</think> b c d e f g h i j k", None),
        (1, "<think>", "So <think> a b c", None),
    ],
)
def test_the_thought_is_closed_only_if_it_outlasts_the_budget(
    text, make, max_tokens, start, wish, expected
):
    assert run(text, make(max_tokens, start), wish, " Yes") == (expected or wish) + " Yes"


def test_a_grammar_takes_hold_after_the_forced_end(text, make):
    form = ReplyForm("open", schema={"type": "object"})
    constraint = make(2, "", reply_grammar(form, text.tokenizer.markers))
    assert run(text, constraint, " a b c d") == " a b</think>"
    encode, allowed = text.tokenizer.encode, list_allowed(constraint)
    assert encode("{")[0] in allowed
    assert encode("Yes")[0] not in allowed


def test_a_draft_ends_where_it_would_overspend(text, make):
    constraint, encode = make(2, ""), text.tokenizer.encode
    assert constraint.trim(encode(" a b c d")) == encode(" a b")
    assert constraint.trim(whole := encode(" a b</think>") + encode(" c")) == whole
    assert [*list_allowed(constraint, encode(" a b"))] == encode("</think>")[:1]
    assert len(list_allowed(constraint)) >= text.tokenizer.size
