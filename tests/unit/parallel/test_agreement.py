"""Whichever rank fails while loading, and wherever, all raise one error and stay in step."""

import torch

from llama_serve.errors import FatalError, LoadError, NoRoomError
from llama_serve.parallel.agreement import all_or_none
from llama_serve.parallel.group import Group
from tests.support import forks

NUM_COLLECTIVES = 2
FAILURES = [
    {},
    *({rank: (place, FatalError("bad \udcff file"))} for rank in range(3) for place in range(3)),
    {1: (2, FatalError("later")), 2: (0, NoRoomError("short"))},
    {1: (1, NoRoomError("short", is_hopeless=True)), 2: (1, FatalError("at once"))},
    {2: (1, KeyError("a bug"))},
]


def load_with_each_failure():
    group, ends = Group.join(torch.device("cpu"), 60), []
    for failures in FAILURES:
        failing_at, error = failures.get(group.rank, (None, None))
        try:
            with all_or_none(group):
                for place in range(NUM_COLLECTIVES + 1):
                    if place == failing_at:
                        raise error
                    if place < NUM_COLLECTIVES:
                        assert group.share(b"x" * (group.rank == place)) == b"x"
            ends.append(None)
        except LoadError as agreed:
            ends.append((str(agreed), agreed.lacks_room))
        assert group.share(ascii(ends).encode()) == ascii(ends).encode()
    group.leave()
    return ends


def test_one_ranks_failure_becomes_every_ranks():
    assert forks.on_ranks(3, load_with_each_failure) == [
        None,
        *[("bad \udcff file", False)] * 9,
        ("short", True),
        ("short", False),
        ("rank 2 failed: 'a bug'", False),
    ]
