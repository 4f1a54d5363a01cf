"""Turns torch's plain RuntimeError for a failed link or peer into a one-line PeerError."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from llama_serve.errors import PeerError, first_line

SOURCE_PLACE = re.compile(r"\[\S+:\d+\] ")  # the [file:line] that begins gloo's messages
# torch gives the kind of an NCCL error on its second line, and NCCL's own words after that.
NCCL_ERROR = re.compile(r"^(nccl[A-Z]\w+): (.*)(?:\s+Last error:\n(?!Exception raised)(.+))?", re.M)
NCCL_CURES = {
    "/dev/shm|shared memory": "give /dev/shm more room, as with Docker's --shm-size 1g, or set "
    "NCCL_SHM_DISABLE=1",
    "out of memory|CUDA calloc": "stop other programs on the GPU, or lower --memory_fraction",
    "peer access": "set NCCL_P2P_DISABLE=1",
}


@contextmanager
def translate_peer_errors(peer: str = "another rank") -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # This rank is at fault, not its peer.
    except RuntimeError as error:
        raise PeerError(_explain(error, peer)) from None


def _explain(error: RuntimeError, peer: str) -> str:
    if not (nccl := NCCL_ERROR.search(str(error))):
        reason = SOURCE_PLACE.sub("", first_line(error).partition(". ")[0], count=1)
        return f"{peer} has died or is not answering: {reason}"
    kind, cause = nccl[1], (nccl[3] or nccl[2]).strip(" .")
    if kind == "ncclRemoteError":
        return f"{peer} has died or is not answering: {cause}"
    cures = (cure for sign, cure in NCCL_CURES.items() if re.search(sign, cause))
    return f"NCCL failed: {cause}; {next(cures, 'NCCL_DEBUG=INFO shows more')}"
