"""The semaphore that owners share. tests/http/api/test_text_fairness.py has its uses."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llama_serve.text.fair_share import FairSemaphore, Requester, requester
from tests.support.waiting import PATIENCE_S, wait_until


class Room:
    """Threads that are named as "a1", for the owner "a", and stay inside until they are let go."""

    def __init__(self, threads):
        self.entered, self._threads, self._exits = [], threads, {}

    def arrive(self, semaphore, name, check=lambda: None):
        """Return once the thread is inside or waiting."""
        is_waiting, self._exits[name] = threading.Event(), threading.Event()

        def visit():
            requester.set(Requester(name[0], lambda: (is_waiting.set(), check())))
            with semaphore.hold():
                self.entered.append(name)
                self._exits[name].wait(PATIENCE_S)

        visitor = self._threads.submit(visit)
        wait_until(lambda: is_waiting.is_set() or name in self.entered)
        return visitor

    def let_go(self, *names):
        for name in names or self._exits:
            self._exits[name].set()


@pytest.fixture
def room(monkeypatch):
    monkeypatch.setattr("llama_serve.text.fair_share.POLL_S", 0.005)
    with ThreadPoolExecutor(8) as threads:
        yield (room := Room(threads))
        room.let_go()


def test_owners_enter_in_rotation(room):
    semaphore = FairSemaphore(1)
    visitors = [room.arrive(semaphore, name) for name in ("a1", "a2", "a3", "b1", "b2", "c1")]
    assert room.entered == ["a1"]
    room.let_go()
    for visitor in visitors:
        visitor.result()
    assert room.entered == ["a1", "b1", "c1", "a2", "b2", "a3"]


def test_spare_places_are_only_for_owners_that_have_none(room):
    semaphore = FairSemaphore(2, num_spare=2)
    for name in ("a1", "a2", "a3", "b1", "b2", "c1", "d1"):
        room.arrive(semaphore, name)
    assert room.entered == ["a1", "a2", "b1", "c1"]
    room.let_go("a1")
    wait_until(lambda: len(room.entered) > 4)
    assert room.entered[4:] == ["d1"]


def test_a_request_that_gives_up_leaves_the_queue(room):
    semaphore = FairSemaphore(1)
    room.arrive(semaphore, "a1")
    with pytest.raises(ZeroDivisionError):
        room.arrive(semaphore, "b1", lambda: 1 / 0).result()
    last = room.arrive(semaphore, "c1")
    assert room.entered == ["a1"]
    room.let_go()
    last.result()
    assert room.entered == ["a1", "c1"]
