"""Stored responses, through OpenAI's own client, and the bounds of their store."""

import openai
import pytest

from llama_serve.api.dialects.responses.store import MAX_AGE_S, Record, Store
from tests.http.api.dialects import CITY, broken_off, call, next_prompt, say
from tests.support.scripted_server import both_ways

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
HI, BYE = ({"role": "user", "content": text} for text in ("Hi", "Bye"))


def create(responses, *items, stream=False, **fields):
    reply = responses.create(model="any", input=list(items), stream=stream, **fields)
    return list(reply)[-1].response if stream else reply


def assert_unknown(responses, response):
    """No way of naming the response finds it, and each error names the cure."""
    reference = {"type": "item_reference", "id": response.output[0].id}
    attempts = [
        (400, lambda: create(responses, BYE, previous_response_id=response.id)),
        (400, lambda: create(responses, HI, reference, BYE)),
        (404, lambda: responses.retrieve(response.id)),
        (404, lambda: responses.delete(response.id)),
    ]
    for status, attempt in attempts:
        with pytest.raises(openai.APIStatusError, match="store: false") as caught:
            attempt()
        assert caught.value.status_code == status


@both_ways
def test_a_chain_of_ids_gives_the_prompt_of_the_whole_conversation(server, stream):
    responses, fields = server.openai().responses, {"stream": stream, "tools": [WEATHER]}
    say(server, call("weather", city="Oslo"))
    first = create(responses, HI, instructions="Only this once.", **fields)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "Snow"}
    say(server, "It snows.")
    second = create(responses, result, previous_response_id=first.id, **fields)
    assert (second.previous_response_id, second.to_dict()["store"]) == (first.id, True)
    server.next_job(), server.next_job()

    create(responses, BYE, previous_response_id=second.id, **fields)
    made, said = first.output[0], second.output[0]
    references = {"type": "item_reference", "id": made.id}, {"id": said.id}
    for one, other in references, (made.to_dict(), said.to_dict()):
        create(responses, HI, one, result, other, BYE, **fields)
    assert next_prompt(server) == next_prompt(server) == next_prompt(server)


@both_ways
def test_a_response_can_be_read_until_it_is_deleted(server, stream):
    responses = server.openai().responses
    response = create(responses, HI, stream=stream, max_output_tokens=2)
    assert responses.retrieve(response.id).to_dict() == response.to_dict()
    with pytest.raises(openai.BadRequestError, match="stream"):
        responses.retrieve(response.id, stream=True)
    responses.delete(response.id)
    assert_unknown(responses, response)


@both_ways
def test_store_false_keeps_nothing(server, stream):
    response = create(server.openai().responses, HI, stream=stream, store=False)
    assert response.to_dict()["store"] is False
    assert_unknown(server.openai().responses, response)


def test_a_failed_response_is_not_stored(server):
    response = broken_off(server, lambda: create(server.openai().responses, HI, stream=True))
    with pytest.raises(openai.NotFoundError):
        server.openai().responses.retrieve(response.id)


def test_only_its_key_sees_a_response_even_with_a_shared_cache(new_server):
    server = new_server(api_key=("mine", "theirs"), share_cache=True).start()
    say(server, "Private")
    response = create(server.openai("mine").responses, HI)
    assert_unknown(server.openai("theirs").responses, response)
    assert server.http.get(f"/v1/responses/{response.id}").status_code == 401
    assert server.openai("mine").responses.retrieve(response.id).output_text == "Private"


def test_stored_items_count_towards_the_limit_on_text_unless_they_are_images(server):
    def continue_with(part):
        items = HI | {"content": [part]}, BYE
        first = create(server.openai().responses, *items)
        return create(server.openai().responses, *items, previous_response_id=first.id)

    data = "A" * 9 * 2**20
    assert continue_with({"type": "input_image", "image_url": data}).status == "completed"
    with pytest.raises(openai.BadRequestError, match="bytes with the stored items"):
        continue_with({"type": "input_file", "file_data": data})


def record(name):
    return Record(b"{}", [b"x" * 1000, b"{}"], {f"item_{name}": b"{}"})


def kept(store, names):
    by_id = [name for name in names if store.get(b"me", name)]
    assert by_id == [name for name in names if store.get_item(b"me", f"item_{name}")]
    return "".join(by_id)


def test_a_full_store_drops_the_oldest_and_a_deletion_makes_room():
    store = Store(max_bytes=3 * record("a").num_bytes)
    for name in "abcdd":
        store.add(b"me", name, record(name))
    assert kept(store, "abcd") == "bcd"
    assert store.delete(b"me", "c")
    store.add(b"me", "e", record("e"))
    assert kept(store, "abcde") == "bde"


def test_a_key_that_fills_the_store_evicts_only_its_own():
    small, large = (Record(b"x" * size, [], {}) for size in (100, 4000))
    store = Store(max_bytes=10_000)
    store.add(b"modest", "first", small)
    for index in range(20):
        store.add(b"greedy", str(index), large)
    assert store.get(b"modest", "first") is small
    assert [index for index in range(20) if store.get(b"greedy", str(index))] == [18, 19]


def test_a_response_expires():
    now = 0
    store = Store(clock=lambda: now)
    store.add(b"me", "a", record("a"))
    now = MAX_AGE_S - 1
    store.add(b"me", "b", record("b"))
    assert kept(store, "ab") == "ab"
    now = MAX_AGE_S
    assert kept(store, "ab") == "b"
