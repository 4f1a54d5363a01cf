"""Resolves a request's references to stored responses, stores its own, and serves them by id.

This happens in the server that checks the client's key. A gateway therefore sends its upstreams
whole conversations, and any of them can serve the next turn.
"""

from collections.abc import Callable
from typing import Annotated, NoReturn

import flask
import msgspec
from flask.blueprints import BlueprintSetupState
from msgspec import Struct

from llama_serve.api.dialects.base import find
from llama_serve.api.dialects.responses.items import item_type
from llama_serve.api.dialects.responses.store import MAX_AGE_S, Record, Store
from llama_serve.api.http.auth import current_owner
from llama_serve.api.http.body import (
    JSON_TYPE,
    Json,
    TooMuchTextError,
    claim_room,
    encode,
    json_response,
    parse_body,
    validate,
)
from llama_serve.api.http.errors import ApiError
from llama_serve.api.http.large_bodies import MAX_BODY_BYTES, MAX_TEXT_BYTES
from llama_serve.config.limits import MAX_MESSAGES, MESSAGES_LIMIT, check_limit
from llama_serve.errors import InputError

_WHY_MISSING = (
    f"a response is kept only for the key that made it, for at most {MAX_AGE_S // 3600} hours, "
    "and not across a restart; send the whole conversation, with `store: false`"
)

routes = flask.Blueprint("history", __name__)


class _Request(Struct):
    input: str | Annotated[list[Json], MESSAGES_LIMIT] = []
    previous_response_id: str = ""
    store: bool = True


@routes.record_once
def _keep_store(state: BlueprintSetupState) -> None:
    state.app.extensions["responses"] = Store()


@routes.get("/v1/responses/<response_id>")
def retrieve(response_id: str) -> flask.Response:
    if flask.request.args.get("stream", "").lower() == "true":
        raise InputError("stream: a stored response comes only whole; leave it out")
    record = _store().get(current_owner(), response_id) or _not_found(response_id)
    return flask.Response(record.response, content_type=JSON_TYPE)


@routes.delete("/v1/responses/<response_id>")
def delete(response_id: str) -> flask.Response:
    if not _store().delete(current_owner(), response_id):
        _not_found(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


def with_history(body: Json) -> tuple[Json, Callable[[Json], Json]]:
    """The request with its whole conversation, and a function for each event or whole response.

    That function fills in the fields about storage, and stores the response once it has ended.
    """
    request, store, owner = validate(body, _Request), _store(), current_owner()
    items, has_references = _conversation(request, store, owner)
    whole = {name: value for name, value in body.items() if name != "previous_response_id"}
    whole["store"] = False
    if has_references:
        whole["input"] = [item for item in _parse(items) if not _is_opaque_reasoning(item)]
    if not request.store:
        items.clear()  # They would last as long as the reply.

    def restore(event: Json) -> Json:
        response = event.get("response", event)
        if isinstance(response, dict) and response.get("object") == "response":
            response["store"] = request.store
            response["previous_response_id"] = request.previous_response_id or None
            if request.store and response.get("status") in ("completed", "incomplete"):
                store.add(owner, str(response.get("id")), _record(response, items))
        return event

    return whole, restore


def _conversation(request: _Request, store: Store, owner: bytes) -> tuple[list[bytes], bool]:
    """The JSON of each item, and whether any came from the store."""
    items: list[bytes] = []
    if has_references := bool(previous := request.previous_response_id):
        if not (record := store.get(owner, previous)):
            raise InputError(f"previous_response_id: {_missing(previous)}")
        items += record.items
    given = request.input
    new = [{"role": "user", "content": given}] if isinstance(given, str) else given
    for index, item in enumerate(new):
        if item_type(item) != "item_reference":
            items.append(msgspec.json.encode(item))
        elif stored := store.get_item(owner, str(item.get("id"))):
            items.append(stored)
            has_references = True
        else:
            raise InputError(f"input[{index}]: item_reference {_missing(str(item.get('id')))}")
    if has_references:  # A short request must not stand for more than a long one may hold.
        check_limit("input", len(items), "items with the stored ones", MAX_MESSAGES)
        check_limit("input", sum(map(len, items)), "bytes with the stored items", MAX_BODY_BYTES)
    return items, has_references


def _parse(items: list[bytes]) -> list[Json]:
    """Parse a conversation as if the request had sent it whole."""
    if (num_bytes := sum(map(len, items))) > MAX_TEXT_BYTES:
        claim_room(num_bytes)
    try:
        parsed: list[Json] = parse_body(b"".join([b'{"input":[', b",".join(items), b"]}"]))["input"]
    except TooMuchTextError:
        raise InputError(
            f"input: {num_bytes} bytes with the stored items, but apart from images the limit is "
            f"{MAX_TEXT_BYTES}"
        ) from None
    return parsed


def _is_opaque_reasoning(item: Json) -> bool:
    """Only the upstream that wrote such an item could resolve it, and it stored nothing."""
    has_text = item.get("content") or item.get("encrypted_content")
    return item.get("type") == "reasoning" and not has_text and not item.get("summary")


def _record(response: Json, inputs: list[bytes]) -> Record:
    output = [item for item in find(response, "output") if isinstance(item, dict)]
    encoded = [*map(msgspec.json.encode, output)]
    by_id = {str(item.get("id")): data for item, data in zip(output, encoded, strict=True)}
    return Record(encode(response), inputs + encoded, by_id)


def _store() -> Store:
    store: Store = flask.current_app.extensions["responses"]
    return store


def _missing(name: str) -> str:
    return f"{name[:80]!r} is not stored: {_WHY_MISSING}"


def _not_found(response_id: str) -> NoReturn:
    raise ApiError(404, f"The response {_missing(response_id)}")
