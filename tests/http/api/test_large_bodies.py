"""Bodies that images take past the limit on text: their parsing, and the room that they share."""

import contextlib
import gzip
import http.client
import json
import random
from unittest.mock import Mock

import pytest

from llama_serve.api.http import body as parsing
from llama_serve.api.http.compression import zstd
from llama_serve.api.http.errors import ApiError
from llama_serve.api.http.large_bodies import (
    MAX_BODY_BYTES,
    ROOM_BYTES,
    Claim,
    Room,
)
from llama_serve.api.http.waitress import Connection
from llama_serve.errors import InputError
from tests.http.api.test_connections import HEAD, connect, error_from
from tests.support.scripted_server import END, Server
from tests.support.waiting import wait_until

LARGE = json.dumps({"content": "Hi", "images": ["A" * 2**20] * 17}).encode()
TEXT_BYTES = 4000  # the limit on text, in the tests that shrink it


@pytest.fixture
def parse(monkeypatch):
    monkeypatch.setattr(parsing, "MAX_TEXT_BYTES", TEXT_BYTES)
    monkeypatch.setattr(parsing, "LONG_STRING_BYTES", 16)
    monkeypatch.setattr(parsing, "MAX_STRING_BYTES", 4 * TEXT_BYTES)
    monkeypatch.setattr(parsing, "claim_room", lambda num_bytes: None)
    return lambda text: parsing.parse_body(text.encode())


def test_a_large_body_means_what_it_does_to_pythons_parser(parse):
    rng = random.Random(0)

    def text():
        pieces = ['"', "\\", "a" * 20, "é", "一", "\n", ":", "[{", " ", '"images":["']
        return "".join(rng.choices(pieces, k=rng.randrange(8)))

    def image():
        return "".join(rng.choices("Ab0+/", k=rng.randrange(4000, 4100))) + rng.choice(["", "\n"])

    for _ in range(200):
        parts = [{"text": text()}, {"image_url": {"url": image()}}]
        fields = [(text(), text()), ("ids", [*range(30)]), ("images", [image(), text()[:2]])]
        body = dict(rng.sample([*fields, ("messages", [{"content": parts}])], 4))
        data = json.dumps(body, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        data = data.replace(*rng.choice([("", ""), ("/", "\\/"), ("+", "\\u002B")]))
        assert parse(data) == body
        place = rng.choice([i for i, char in enumerate(data) if char in '"\\,:'])
        damaged = data[:place] + data[place + 1 :]
        assert outcome(parse, damaged) == outcome(json.loads, damaged)


def outcome(parse, text):
    try:
        return parse(text)
    except (ValueError, InputError, ApiError):
        return None


@pytest.mark.parametrize(
    "shape",
    [
        '{"prompt": "DATA"}',
        '{"images": [], "DATA": 1}',
        '{"messages": [{"content": [{"type": "text", "text": "DATA"}]}]}',
        '{"messages": [{"content": [{"type": "document", "source": {"data": "DATA"}}]}]}',
        '{"messages": [{"content": [{"type": "tool_use", "input": {"images": ["DATA"]}}]}]}',
        '{"tools": [{"image_url": "DATA"}]}',
        '{"images": ["DATA😀"]}',
        '{"images": ["DATA\\u4e00"]}',
        '{"images": ["DATADATADATADATADATA"]}',
    ],
)
def test_what_is_no_image_keeps_the_limit_on_text(parse, shape):
    assert parse(shape.replace("DATA", "A" * (TEXT_BYTES // 6)))
    with pytest.raises(parsing.TooMuchTextError):
        parse(shape.replace("DATA", "A" * TEXT_BYTES))


def test_the_text_of_a_large_body_is_checked_and_mended_as_any_other(parse):
    opening = f'{{"images": ["{"A" * TEXT_BYTES}"], "x": '
    assert parse(opening + '"\\ud83e"}')["x"] == "\ufffd"
    with pytest.raises(InputError, match="128 levels"):
        parse(opening + "[" * 128 + "]" * 128 + "}")


def test_no_owner_takes_over_half_of_the_room_that_is_left():
    def fill(owner):
        with pytest.raises(ApiError) as raised:
            for _ in range(17):
                room.grant(claim := Claim(), owner, ROOM_BYTES // 16)
                claims.append(claim)
        return sum(each.owner == owner and not each.is_over for each in claims), raised.value.status

    room, claims = Room(), []
    assert [*map(fill, "abcdef")] == [(8, 429), (4, 429), (2, 429), (1, 429), (1, 429), (0, 503)]
    room.grant(claims[0], "a", ROOM_BYTES // 16)  # A body is claimed for again once it is read.
    claims[0].is_over = True
    assert [*map(fill, "af")] == [(7, 429), (1, 429)]


@pytest.fixture(scope="module")
def keyed():
    server = Server(api_key=("mine", "yours"))
    server.script = [END]
    try:
        yield server.start()
    finally:
        server.stop()


def announce(server, key):
    head = b"X-Api-Key: %b\r\nContent-Length: %d\r\n\r\n" % (key.encode(), MAX_BODY_BYTES)
    return connect(server, HEAD + head)


def post(server, key, content, **headers):
    return server.http.post("/tokenize", content=content, headers={"X-Api-Key": key} | headers)


def test_a_large_body_needs_a_key_before_it_is_read(keyed):
    assert error_from(announce(keyed, "wrong"))[0] == 401
    chunks = b"100000\r\n%b\r\n" % (b" " * 2**20) * 17
    assert (
        error_from(connect(keyed, HEAD + b"Transfer-Encoding: chunked\r\n\r\n" + chunks))[0] == 401
    )
    assert post(keyed, "wrong", LARGE).status_code == 401


def test_room_comes_back_however_a_body_was_sent(keyed):
    for _ in range(4):  # One key has room for three bodies of unknown size.
        assert post(keyed, "mine", iter([LARGE, b"x"])).status_code == 400
    assert post(keyed, "mine", iter([LARGE])).status_code == 200
    for encoding, packed in ("gzip", gzip.compress(LARGE, 0)), ("zstd", zstd.compress(LARGE)):
        assert post(keyed, "mine", packed, **{"Content-Encoding": encoding}).status_code == 200


def test_a_key_at_its_share_holds_up_no_other_key_and_no_small_body(keyed):
    packed = zstd.compress(LARGE), {"Content-Encoding": "zstd"}
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(announce(keyed, "mine"))
        wait_until(lambda: post(keyed, "mine", packed[0], **packed[1]).status_code == 429)
        with announce(keyed, "mine") as client:
            (response := http.client.HTTPResponse(client)).begin()
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert post(keyed, "yours", LARGE).status_code == 200
        assert post(keyed, "mine", b'{"content": "Hi"}').status_code == 200
    wait_until(lambda: post(keyed, "mine", packed[0], **packed[1]).status_code == 200)


@pytest.mark.parametrize(("num_mib", "limit_s"), [(15, 60), (16, 120), (159, 600)])
def test_each_part_of_a_large_body_earns_it_more_time(num_mib, limit_s):
    request = Mock(began_at=0, body_bytes_received=num_mib * 2**20)
    connection = Mock(request=request, requests=[], total_outbufs_len=0, overload_error=None)
    Connection.check_time(connection, limit_s, timeout_s=60)
    connection.cut_short.assert_not_called()
    Connection.check_time(connection, limit_s + 1, timeout_s=60)
    assert f"over {limit_s} s" in str(connection.cut_short.call_args.args[1])
