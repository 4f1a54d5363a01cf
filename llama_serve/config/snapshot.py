"""The last settings that a server accepted, kept so that a restart of its ranks uses the same.

Reading the config file again could silently remove a key. A snapshot holds secrets, so it lives
only in a file in memory: the launcher's, or under plain torchrun that of launch/keeper.py. A reload
appends to that file, so a crash in mid-write leaves the earlier snapshot whole.
"""

import logging
import os
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from llama_serve.config.lora_flags import list_adapters
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError, first_line
from llama_serve.host import open_nameless_file

VARIABLE = "LLAMA_SERVE_SNAPSHOT"  # the path of that file
LENGTH_BYTES = 8  # before each snapshot in it
# The settings that name a file which the ranks read later. Key files are in `api_key` by now.
FILE_SETTINGS = ("chat_template_file", "tokenizer_path")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")  # if --tokenizer_path is a folder

log = logging.getLogger(__name__)


class Snapshot(msgspec.Struct, frozen=True):
    settings: Settings
    files: dict[str, bytes | None]  # by the setting's value; None if it could not be read
    model_stamps: dict[str, int]  # A model is too large to copy, but a change can be reported.


def take(settings: Settings) -> bytes:
    models = settings.local_models
    paths = {path for model in models for name in FILE_SETTINGS if (path := getattr(model, name))}
    places = {place for model in models if (place := model.model or model.ckpt_dir)}
    places |= {name for m in models for name, _ in list_adapters(m.lora, m.lora_scaled)}
    places |= {model.mmproj for model in models if model.mmproj}
    places |= {model.draft_model for model in models if model.draft_model}
    files = {path: _read(path) for path in paths}
    stamps = {place: stamp for place in places if (stamp := _stamp(place))}
    try:
        data = msgspec.msgpack.encode(Snapshot(settings, files, stamps))
    except UnicodeError:
        raise FatalError("a flag or an environment variable is not valid UTF-8") from None
    except OverflowError as error:
        raise FatalError(f"bad --chat_template_kwargs: {first_line(error)}") from None

    return len(data).to_bytes(LENGTH_BYTES) + data


def save(settings: Settings) -> None:
    """Make these the settings for a restart, if anything may restart this server."""
    data = take(settings)
    if path := os.environ.get(VARIABLE):
        with Path(path).open("r+b") as file:
            last, end = _find_last(file.read())
            if last != data[LENGTH_BYTES:]:
                file.truncate(file.seek(end))
                file.write(data)


def _find_last(data: bytes) -> tuple[bytes, int]:
    """Return the last whole snapshot in the file, and where it ends."""
    start = end = 0
    while (stop := end + LENGTH_BYTES + int.from_bytes(data[end : end + LENGTH_BYTES])) <= len(
        data
    ):
        start, end = end + LENGTH_BYTES, stop
    return data[start:end], end


def stamp_files(model: Settings) -> int:
    """Return a checksum of the files that a model's FILE_SETTINGS name."""
    paths = filter(None, (getattr(model, name) for name in FILE_SETTINGS))
    return zlib.crc32(b"".join(_read(path) or b"" for path in paths))


def restore(data: bytes) -> Settings:
    """Return the settings for this rank. A file that has changed is replaced with its copy."""
    snapshot = msgspec.msgpack.decode(_find_last(data)[0], type=Snapshot)
    if os.environ.get("RANK") != "0":  # Only rank 0 and its child processes read those files.
        return snapshot.settings
    for place, stamp in snapshot.model_stamps.items():
        if _stamp(place) != stamp:
            log.warning("WARNING: %s has changed since the start; loading it as it is now", place)
    copies = {}
    for path, content in snapshot.files.items():
        if content is not None and content != _read(path):
            log.warning("%s has changed since the start; using it as it was then", path)
            copies[path] = share(content)

    def with_copies(model: Settings) -> Settings:
        paths = {name: getattr(model, name) for name in FILE_SETTINGS}
        own = {name: copies.get(path, path) for name, path in paths.items()}
        return replace(model, **own, tables=tuple(map(with_copies, model.tables)))

    return with_copies(snapshot.settings)


def share(content: bytes) -> str:
    """Return a path to `content`, which only this user can open, and while this process lives."""
    fd = open_nameless_file()
    with os.fdopen(fd, "wb", closefd=False) as file:
        file.write(content)
    return f"/proc/{os.getpid()}/fd/{fd}"


def _read(name: str) -> bytes | None:
    """Errors are left to the code that uses the file, which names the flag."""
    path = Path(name).expanduser()
    with suppress(OSError):
        for candidate in (path, *(path / file for file in TOKENIZER_FILES)):
            if candidate.is_file():
                return candidate.read_bytes()
    return None


def _stamp(place: str) -> int | None:
    """Return a checksum of the sizes and times of a model's files, or None if it is no path."""
    path = Path(place).expanduser()
    try:
        files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
        facts = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    except (OSError, ValueError):
        return None
    return zlib.crc32(ascii(facts).encode())
