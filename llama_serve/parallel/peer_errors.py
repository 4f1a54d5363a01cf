"""torch reports a dead or silent peer as a plain RuntimeError. This makes one line of it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from llama_serve.errors import FatalError, first_line

SOURCE_PLACE = re.compile(r"\[\S+:\d+\] ")  # which gloo puts before its reasons


@contextmanager
def translate_peer_errors(peer: str = "another rank") -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # This rank's own trouble.
    except RuntimeError as error:
        reason = SOURCE_PLACE.sub("", first_line(error).partition(". ")[0], count=1)
        raise FatalError(f"{peer} has died or is not answering: {reason}") from None
