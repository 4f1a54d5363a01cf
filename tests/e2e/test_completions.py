"""Both text completion routes on the real model: OpenAI's client, and transformers as the judge."""

import json
import re

import jsonschema
import openai
import pytest
import transformers

from tests.support import models

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, of the route

# Longer than a cache block, with a character that spans tokens, and in a chat format.
TEXTS = [
    "[INST] One, two, three, four, five, six, seven, eight, nine, ten 🦙 and more [/INST]",
    "The capital of France is Paris",
]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(models.SMOLLM)


@pytest.fixture
def complete(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield lambda **fields: client.completions.create(model="any", **{"temperature": 0} | fields)


@pytest.mark.parametrize("max_tokens", [1, 0])
def test_echo_scores_a_batch_of_ids_as_transformers_does(complete, tokenizer, max_tokens):
    prompts = [tokenizer.encode(text) for text in TEXTS] + [[100]]
    reply = complete(prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, seed=1234)
    assert reply.usage.prompt_tokens == sum(map(len, prompts))
    for ids, choice in zip(prompts, reply.choices, strict=True):
        table = models.oracle_logits(models.SMOLLM, tuple(ids)).log_softmax(dim=1)
        best = table.argmax(dim=1).tolist()
        scored = ids[1:] + best[-1:][:max_tokens]
        first, *own = choice.logprobs.token_logprobs
        assert (first, choice.logprobs.top_logprobs[0]) == (None, None)
        assert own == pytest.approx([table[i, t].item() for i, t in enumerate(scored)], abs=1e-3)
        # lm-eval-harness tells a greedy token by exact equality.
        tops = choice.logprobs.top_logprobs[1:]
        is_greedy = [value == max(top.values()) for value, top in zip(own, tops, strict=True)]
        assert is_greedy == [token == best[i] for i, token in enumerate(scored)]


def test_echo_runs_text_as_written_and_streams_the_same(complete, tokenizer):
    request = {"prompt": TEXTS[0], "echo": True, "logprobs": 2, "max_tokens": 3}
    [whole] = complete(**request).choices
    ids = tokenizer.encode(TEXTS[0])
    assert whole.text == tokenizer.decode(ids + models.oracle_greedy(models.SMOLLM, ids, 3))
    tokens, offsets = whole.logprobs.tokens, whole.logprobs.text_offset
    assert len(tokens) == len(ids) + 3
    assert any(token.startswith("bytes:\\x") for token in tokens)
    for token, offset in zip(tokens, offsets, strict=True):
        assert token.startswith("bytes:") or whole.text.startswith(token, offset)

    parts = [chunk.choices[0] for chunk in complete(**request, stream=True)]
    assert "".join(part.text for part in parts) == whole.text
    assert [token for part in parts for token in part.logprobs.tokens] == tokens
    assert [offset for part in parts for offset in part.logprobs.text_offset] == offsets


def test_choices_differ_and_a_seed_repeats_them_in_a_stream(complete):
    request = {"prompt": ["Once", "Why"], "n": 2, "temperature": 1.5, "seed": 1, "max_tokens": 6}
    whole = complete(**request)
    texts = [choice.text for choice in whole.choices]
    assert len(set(texts)) == 4
    assert (whole.usage.prompt_tokens, whole.system_fingerprint[0]) == (2, "b")

    *chunks, last = complete(**request, stream=True, stream_options={"include_usage": True})
    parts = [chunk.choices[0] for chunk in chunks]
    assert ["".join(p.text for p in parts if p.index == index) for index in range(4)] == texts
    assert sorted(part.index for part in parts if part.finish_reason) == [0, 1, 2, 3]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_response_format_is_enforced(complete):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
    [choice] = complete(prompt="Hi", max_tokens=40, extra_body={"response_format": form}).choices
    jsonschema.validate(json.loads(choice.text), SCHEMA)
    assert choice.finish_reason == "stop"


def test_grammar_and_json_schema_are_enforced(server):
    grammar = 'root ::= answer "," [0-9]{2}\nanswer ::= "yes" | "no"'
    reply = server.complete(prompt="Hi", grammar=grammar, n_predict=20)
    assert re.fullmatch(r"(yes|no),\d\d", reply["content"])
    reply = server.complete(prompt="Hi", json_schema=SCHEMA, n_predict=40)
    jsonschema.validate(json.loads(reply["content"]), SCHEMA)


def test_text_ids_and_a_mix_give_the_probabilities_of_transformers(server, tokenizer):
    ids = tokenizer.encode("The capital of France is")
    top = models.oracle_logits(models.SMOLLM, tuple(ids))[-1].log_softmax(dim=0).topk(3)
    prompts = ["The capital of France is", ids, [*ids[:2], " of France", ids[-1]]]
    replies = server.complete(prompt=prompts, n_probs=3, n_predict=1)
    assert len(replies) == 3
    for reply in replies:
        [entry] = reply["completion_probabilities"]
        assert [choice["id"] for choice in entry["top_logprobs"]] == top.indices.tolist()
        logprobs = [choice["logprob"] for choice in entry["top_logprobs"]]
        assert logprobs == pytest.approx(top.values.tolist(), abs=1e-3)
