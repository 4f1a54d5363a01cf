"""The cache of images' rows, with a tower that encodes when the test lets it."""

import queue
from contextlib import ExitStack, suppress

import pytest

from llama_serve.api.core.vision.rows import RowCache
from llama_serve.api.http.errors import ApiError
from llama_serve.ipc.images import Layout, Refusal
from llama_serve.ipc.messages import KeepRows, Rows
from llama_serve.text.chat.images import Image
from tests.support.waiting import PATIENCE_S, wait_until


class Rig:
    """Each image is a letter, and its rows take one byte."""

    def __init__(self, max_bytes=100):
        self.encoded, self.on_rank_0, self.answers = "", set(), queue.Queue()
        self.cache = RowCache(self, self.receive, 0, max_bytes)

    def encode(self, data, check):
        self.encoded += data.decode()
        while True:
            with suppress(queue.Empty):
                return self.answers.get(timeout=0.005)
            check()

    def receive(self, message):
        change = self.on_rank_0.add if isinstance(message, KeepRows) else self.on_rank_0.remove
        change(message.digest.decode())

    def hold(self, names, owner=""):
        images = [Image(name.encode(), name.encode, Layout(["", ""], [1])) for name in names]
        return self.cache.hold(images, owner)

    def allow(self, count):
        for _ in range(count):
            self.answers.put(Rows(b"x", "float32"))

    def request(self, names):
        with self.hold(names) as wait:
            assert wait(PATIENCE_S) and {*names} <= self.on_rank_0


def test_a_conversation_encodes_each_image_once():
    rig = Rig()
    rig.allow(9)
    for names in ("a", "ab", "abab", "abc"):
        rig.request(names)
    assert rig.encoded == "abc"


def test_the_least_recently_used_rows_go_but_none_that_a_request_holds():
    rig = Rig(max_bytes=3)
    rig.allow(9)
    for names in ("abc", "a", "d"):
        rig.request(names)
    assert rig.on_rank_0 == {*"acd"}
    rig.request("efcad")  # more than fit
    assert rig.encoded == "abcdef" and len(rig.on_rank_0) == 3


def test_owners_take_turns_and_share_an_image_that_both_wait_for():
    rig = Rig()
    with ExitStack() as stack:
        first = stack.enter_context(rig.hold("abcde", "one"))
        wait_until(lambda: rig.encoded)
        second = stack.enter_context(rig.hold("xe", "two"))
        assert not first(0) and not second(0)
        rig.allow(6)
        assert first(PATIENCE_S) and second(0)
    assert rig.encoded == "axbecd"


def test_an_abandoned_request_takes_no_more_of_the_tower():
    rig = Rig()
    with rig.hold("abc"):
        wait_until(lambda: rig.encoded)
    with rig.hold("x") as wait:
        wait_until(lambda: rig.encoded == "ax")
        rig.allow(1)
        assert wait(PATIENCE_S)
    assert rig.on_rank_0 == {"x"}


def test_a_failure_is_not_remembered():
    rig = Rig()
    rig.answers.put(Refusal("cannot be encoded: memory is short", "server"))
    with pytest.raises(ApiError, match="memory is short"):
        rig.request("a")
    rig.allow(1)
    rig.request("a")
