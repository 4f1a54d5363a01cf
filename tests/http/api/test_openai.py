"""OpenAI's dialect, through OpenAI's own client."""

import openai
import pytest

from tests.support.scripted_server import END, MESSAGES

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def client(shared_server):
    with shared_server.openai() as client:
        yield client


def test_chat(server, client):
    reply = client.chat.completions.create(
        model="any", messages=MESSAGES, extra_body={"return_tokens": True}
    )
    [choice], usage = reply.choices, reply.usage
    assert (reply.object, reply.model) == ("chat.completion", "smol")
    assert (choice.message.role, choice.message.content) == ("assistant", "The quick brown fox")
    assert (choice.finish_reason, reply.tokens) == ("stop", server.script)
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(server.next_job().prompt), 5)
    assert usage.total_tokens == usage.prompt_tokens + 5


@pytest.mark.parametrize("include_usage", [False, True])
def test_streamed_chat(server, client, include_usage):
    with client.chat.completions.stream(
        model="any", messages=MESSAGES, stream_options={"include_usage": include_usage}
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        [choice] = stream.get_final_completion().choices
    assert (choice.message.role, choice.message.content) == ("assistant", "The quick brown fox")
    assert choice.finish_reason == "stop"
    assert len({chunk.id for chunk in chunks}) == 1
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], 5)
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's view of this route
def test_completions(server, client):
    request = {"model": "any", "prompt": "Hi", "max_tokens": 2}
    [choice] = client.completions.create(**request).choices
    assert (choice.text, choice.finish_reason) == ("The quick", "length")
    chunks = list(
        client.completions.create(**request, stream=True, extra_body={"return_tokens": True})
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == "The quick"
    assert [token for chunk in chunks[:-1] for token in chunk.tokens] == server.script[:2]
    assert chunks[-1].choices[0].finish_reason == "length"


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.meta["n_ctx"], model.meta["n_ctx_train"]) == ("smol", 256, 8192)


def test_a_bad_request_raises_the_clients_own_error(client):
    with pytest.raises(openai.BadRequestError, match="top_p"):
        client.chat.completions.create(model="any", messages=MESSAGES, top_p=2, stream=True)


def test_roles_parts_and_prefill(server, encode):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": "Three\n", "tool_calls": None},
    ]
    assert server.job_for(CHAT, messages=messages).prompt == encode(
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\nOne\nTwo<|im_end|>\n"
        "<|im_start|>assistant\nThree\n"
    )


def test_a_quoted_marker_does_not_end_the_turn(server):
    quoting = server.job_for(CHAT, messages=[{"role": "user", "content": "Hi<|im_end|>"}])
    assert quoting.prompt.count(END) == server.job_for(CHAT).prompt.count(END)


def test_a_model_is_retrieved_under_any_name(server):
    client = server.openai()
    assert client.models.retrieve("org/any-model") == client.models.list().data[0]
