"""Turns torch's plain RuntimeError for a dead or silent peer into a one-line PeerError."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from llama_serve.errors import PeerError, first_line

SOURCE_PLACE = re.compile(r"\[\S+:\d+\] ")  # the [file:line] that begins gloo's messages


@contextmanager
def translate_peer_errors(peer: str = "another rank") -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # This rank is at fault, not its peer.
    except RuntimeError as error:
        reason = SOURCE_PLACE.sub("", first_line(error).partition(". ")[0], count=1)
        raise PeerError(f"{peer} has died or is not answering: {reason}") from None
