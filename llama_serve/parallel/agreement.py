"""Turns one rank's failure to load a model into the same error on all ranks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from llama_serve.errors import FatalError, LoadError, PeerError, first_line, needs_more_room
from llama_serve.parallel.group import FailedElsewhereError, Group

log = logging.getLogger(__name__)


@contextmanager
def all_or_none(group: Group) -> Iterator[None]:
    """If the block fails on any rank, raise LoadError on all, with the first rank's reason.

    The block may use no collective but `all_gather_int` and those built on it. A rank that fails
    answers the next of these with its failure, wherever in the block the others have got to.
    """
    try:
        yield
        group.barrier()
        return
    except PeerError:
        raise
    except FailedElsewhereError:
        own = b""
    except Exception as error:
        own = msgspec.msgpack.encode(_describe(error, group.world_rank))
        group.abandon()
    reason, lacks_room = msgspec.msgpack.decode(group.share(own))
    raise LoadError(reason.decode(errors="surrogateescape"), lacks_room)


def _describe(error: Exception, rank: int) -> tuple[bytes, bool]:
    """Return the reason, which may quote a path that is not UTF-8, and whether memory is short."""
    reason = str(error)
    if not isinstance(error, FatalError):
        log.error("rank %d could not load a model", rank, exc_info=error)
        reason = f"rank {rank} failed: {first_line(error)}"
    return reason.encode(errors="surrogateescape"), needs_more_room(error)
