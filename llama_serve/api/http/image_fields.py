"""Where a request's JSON holds images, in every dialect, for code that must keep them from text.

Nobody has validated that JSON, so a value of the wrong type is no image.
"""

import base64
import contextlib
import hashlib
import re
from collections.abc import Callable
from typing import Any

_Change = Callable[[str], str]

DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
# The fields on the way to an image. A tool's arguments and schemas are not among them.
_BODY_FIELDS = ("messages", "input", "prompt", "system")
_PART_FIELDS = ("content", "output", "source")
_IMAGE_FIELDS = ("image_url", "images", "multimodal_data", "image_data")
_IMAGE_FIELDS_BY_TYPE = {"image": ("source", "data"), "image_generation_call": ("result",)}


def map_images(body: dict[str, Any], change: _Change) -> dict[str, Any]:
    """A copy of `body` with `change` applied to each image, which is base64 or a URL."""
    return _in_object(body, _BODY_FIELDS, change)


def take_images(body: dict[str, Any], stand_in: str = "") -> tuple[dict[str, Any], list[str]]:
    """A copy of `body` with `stand_in` for each image, and the images in the order of its JSON."""
    images = []

    def take(image: str) -> str:
        images.append(image)
        return stand_in

    return map_images(body, take), images


def decode_base64(data: str) -> bytes:
    """Decode either alphabet, with or without its padding, or raise ValueError."""
    return base64.urlsafe_b64decode(data + "==")


def name_image(image: str) -> str:
    """What a log keeps of an image: its file's digest, if the request holds the file."""
    header = DATA_URL.match(image := image.lstrip())
    data = image[header.end() :] if header else image
    if ":" not in data:  # as any other URL has
        with contextlib.suppress(ValueError):
            return f"[image sha256:{hashlib.sha256(decode_base64(data)).hexdigest()}]"
    return "[image]"


def _in_object(holder: dict[str, Any], fields: tuple[str, ...], change: _Change) -> dict[str, Any]:
    kind = holder.get("type")
    own = _IMAGE_FIELDS_BY_TYPE.get(kind, ()) if isinstance(kind, str) else ()
    changed = dict(holder)
    for name, value in holder.items():
        if name in _IMAGE_FIELDS or name in own:
            changed[name] = _in_images(value, change)
        elif name in fields:
            changed[name] = _in_parts(value, change)
    return changed


def _in_parts(value: Any, change: _Change) -> Any:
    if isinstance(value, list) and not {dict, list}.isdisjoint(map(type, value)):
        return [_in_parts(item, change) for item in value]
    return _in_object(value, _PART_FIELDS, change) if isinstance(value, dict) else value


def _in_images(value: Any, change: _Change) -> Any:
    if isinstance(value, list):
        return [_in_images(item, change) for item in value]
    if isinstance(value, dict):
        return {k: _in_images(v, change) if k in ("url", "data") else v for k, v in value.items()}
    return change(value) if value and isinstance(value, str) else value
