"""From what a request gives for an image, be it base64 or a URL, to a measured Image."""

import base64
import hashlib
import re
import threading
import time
from collections.abc import Callable
from functools import partial

import flask

from llama_serve.api.core.image_fetch import fetch_image
from llama_serve.api.core.meter import current_meter
from llama_serve.api.core.vision.rows import as_error
from llama_serve.api.core.vision.tower import Tower
from llama_serve.api.http.body import claim_room
from llama_serve.api.http.image_fields import DATA_URL, decode_base64
from llama_serve.api.http.large_bodies import MAX_BODY_BYTES
from llama_serve.api.http.settings import current_settings
from llama_serve.api.http.waitress import current_client
from llama_serve.errors import InputError
from llama_serve.ipc.images import Layout, Refusal
from llama_serve.text.chat.images import Image
from llama_serve.text.fair_share import FairSemaphore, requester

FETCH_S = 30  # for all of a request's URLs
NUM_LAYOUTS = 16_384  # that are remembered

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]{1,31}:", re.IGNORECASE)
_BASE64 = re.compile(r"[\w+/=\s-]+", re.ASCII)


class ImageReader:
    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self._layouts: dict[bytes, Layout | Refusal] = {}  # by digest, least recently used first
        self._lock = threading.Lock()
        self._measuring = FairSemaphore(1, num_spare=1)  # No owner gets both tower threads.

    def read(self, source: str) -> Image:
        """Raise InputError, with a clause whose subject is the image, if it is of no use."""
        content, read = _open(source)
        # With the cache salt, no key can tell by the time taken what another key has sent.
        hasher = hashlib.sha256(hashlib.sha256(current_meter().cache_salt).digest())
        hasher.update(content)
        digest = hasher.digest()
        if isinstance(result := self._measure(digest, read), Refusal):
            raise InputError(result.reason)
        return Image(digest, read, result)

    def _measure(self, digest: bytes, read: Callable[[], bytes]) -> Layout | Refusal:
        if not (result := self._layouts.get(digest)):
            with self._measuring.hold():
                result = self._tower.measure(read(), requester.get().check)
        if isinstance(result, Refusal) and result.cause == "server":
            raise as_error(result, "an image")
        with self._lock:
            self._layouts.pop(digest, None)
            self._layouts[digest] = result
            if len(self._layouts) > NUM_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
        return result


def _open(source: str) -> tuple[bytes, Callable[[], bytes]]:
    """Return bytes that identify an image, and a function for its file.

    Base64 is identified as it stands, so that an image which is known need not be decoded again.
    """
    if not source:
        raise InputError("has no data, and this server keeps no files; send it in base64")
    if header := DATA_URL.match(source):
        start = header.end()
    elif _SCHEME.match(source) and source[:5].lower() != "data:":
        data = _fetch(source)
        return base64.b64encode(data), lambda: data
    else:
        start = 0
    if not _BASE64.fullmatch(source, start, start + 4096):
        raise InputError("is not base64, and this server opens no path; send it in base64")
    return source[start:].encode(), partial(_decode, source, start)


def _fetch(url: str) -> bytes:
    """A request keeps the files that it has fetched, so they count as part of its body."""
    num_held = current_client().claim.num_bytes
    if num_held >= MAX_BODY_BYTES:
        limit = f"{MAX_BODY_BYTES // 2**20} MiB"
        raise InputError(f"is at a URL, and the request's images have reached the limit of {limit}")
    deadline = flask.g.setdefault("fetch_deadline", time.monotonic() + FETCH_S)
    data = fetch_image(url, current_settings().image_hosts, deadline)
    claim_room(num_held + len(data))
    return data


def _decode(source: str, start: int) -> bytes:
    try:
        return decode_base64(source[start:])
    except ValueError:
        raise InputError("is not valid base64; is it cut short?") from None
