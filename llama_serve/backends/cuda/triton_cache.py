"""Triton trusts what it finds in its cache, even a file that a power cut has left half written."""

import hashlib
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager


class CheckedCache(FileCacheManager):  # type: ignore[misc]
    """A file counts only if it matches the digest beside it. Otherwise it is compiled again."""

    def put(self, data: bytes | str, filename: str, binary: bool = True) -> str:
        path: str = super().put(data, filename, binary)
        super().put(_digest(path), f"{filename}.sha256")
        return path

    def has_file(self, filename: str) -> bool:
        path = self._make_path(filename)
        try:
            return Path(f"{path}.sha256").read_bytes() == _digest(path)
        except OSError:
            return False

    def get_group(self, filename: str) -> dict[str, str] | None:
        group: dict[str, str] | None = super().get_group(filename)
        return group if group and all(map(self.has_file, group)) else None


def distrust_cache() -> None:
    knobs.cache.manager_class = knobs.cache.manager_class or CheckedCache


def _digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()
