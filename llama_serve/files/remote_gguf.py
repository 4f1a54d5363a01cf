"""Copies a GGUF file from the Hugging Face Hub without its weights, by ranged reads.

The copy is a sparse file of the right size, with zeros for weights. So the readers judge it exactly
as they would the real file, after a download of megabytes.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from llama_serve.files.gguf_header import ShortHeaderError, read_beginning

# A header does not state its length, so these are tried in turn. Gemma 4's takes 16 MB.
HEADER_SIZES = (1 << 20, 16 << 20, 64 << 20)
LATER_LAYER = re.compile(r"(\w\.)?blk\.(?!0\.)")


def copy_without_weights(repo: str, name: str, copy: Path, token: str | None = None) -> None:
    """Raise FatalError if the header is bad, and any other error if it cannot be fetched."""
    from huggingface_hub import hf_hub_url

    url = hf_hub_url(repo, name)
    with copy.open("wb") as file:
        for size in HEADER_SIZES:
            file_size = _copy_range(url, range(file.tell(), size), file, token)
            if size >= file_size:
                return
            with suppress(ShortHeaderError):
                tensors = read_beginning(copy).tensors
                break
        else:
            raise OSError("its header is too long")
        # Opening a model may read config values from vectors, such as the factors of RoPE.
        for tensor_name, tensor in tensors.items():
            span = range(max(tensor.start, size), min(tensor.start + tensor.num_bytes, file_size))
            if span and len(tensor.shape) == 1 and not LATER_LAYER.match(tensor_name):
                _copy_range(url, span, file, token)
        file.truncate(file_size)


def _copy_range(url: str, span: range, file: BinaryIO, token: str | None) -> int:
    """Copy these bytes to the same place in `file`. Return the size of the remote file."""
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers(token=token)
    headers |= {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
    timeout_s = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=timeout_s
    ) as response:
        if response.status_code != 206:  # A mirror that ignores the range sends the whole file.
            raise OSError(f"a ranged read got status {response.status_code}")
        file.seek(span.start)
        file.write(response.read())
        file.flush()
        return int(response.headers["Content-Range"].rpartition("/")[2])
