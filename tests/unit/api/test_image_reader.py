"""The measuring of images, with a tower that answers when the test lets it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from llama_serve.api.core.vision import reader
from llama_serve.ipc.images import Layout
from llama_serve.text.fair_share import Requester, requester
from tests.support.waiting import PATIENCE_S, wait_until


def test_one_owners_slow_images_do_not_hold_up_anothers(monkeypatch):
    monkeypatch.setattr(reader, "current_meter", lambda: SimpleNamespace(cache_salt=b""))
    layout, is_over, waiting = Layout(["", ""], [1]), threading.Event(), set()

    def measure(data, check):
        while requester.get().owner == "slow" and not is_over.wait(0.005):
            check()
        return layout

    def read(owner):
        requester.set(Requester(owner, lambda: waiting.add(threading.get_ident())))
        return images.read("AAAA")

    images = reader.ImageReader(SimpleNamespace(measure=measure))
    with ThreadPoolExecutor(3) as pool:
        try:
            pool.map(read, ["slow"] * 2)
            wait_until(lambda: len(waiting) == 2)
            assert pool.submit(read, "quick").result(PATIENCE_S).layout == layout
        finally:
            is_over.set()
