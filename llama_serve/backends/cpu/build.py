"""Compiles the kernels for the processor at hand, once, into the user's cache."""

import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

from llama_serve.errors import FatalError
from llama_serve.parallel.step import BLOCK_SIZE

log = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("csrc")
FLAGS = "-std=c++17 -O3 -ffp-contract=fast -fno-math-errno -fPIC -fvisibility=hidden -pthread"
# For AMD's Zen, GCC splits some multiply-adds, and rounding would then follow a tile's height.
FLAGS += " --param=avoid-fma-max-bits=0"
NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
DIGEST_BYTES = hashlib.sha256().digest_size


def build(dtype: torch.dtype) -> Path:
    """The library for weights of this dtype. CXX and LLAMA_SERVE_CPU_FLAGS steer the build."""
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *FLAGS.split(),
        *shlex.split(os.environ.get("LLAMA_SERVE_CPU_FLAGS", NATIVE)),
        f"-DELEMENT={str(dtype).removeprefix('torch.')}",
        f"-DBLOCK_SIZE={BLOCK_SIZE}",
    ]
    # The predefined macros name the compiler's version and all that "native" turns on.
    macros = sorted(_compile([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    sources = [path.read_text() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])]
    key = hashlib.sha256(repr([command, macros, sources]).encode()).hexdigest()[:20]

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llama_serve"
    library = cache / "kernels" / f"{key}.so"
    if not _is_whole(library):
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not _is_whole(library):
                log.info("compiling the CPU kernels for this processor, once")
                _write(library, [*command, "-shared", str(SOURCES / "library.cpp")])
    return library


def _write(library: Path, command: list[str]) -> None:
    """A build that is killed leaves its files in one folder, which the next one clears."""
    scratch = library.with_suffix(".tmp")
    scratch.mkdir(exist_ok=True)
    unfinished = scratch / f"{os.getpid()}.so"  # A killed rank's compiler may still be running.
    try:
        _compile([*command, "-o", str(unfinished)], TMPDIR=str(scratch))
        code = unfinished.read_bytes()
        unfinished.write_bytes(code + hashlib.sha256(code).digest())  # The loader ignores a tail.
        unfinished.replace(library)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _is_whole(library: Path) -> bool:
    """Check the library's digest. Loading one that a power cut truncated would end in SIGBUS."""
    data = library.read_bytes() if library.exists() else b""
    return hashlib.sha256(data[:-DIGEST_BYTES]).digest() == data[-DIGEST_BYTES:]


def _compile(command: list[str], **variables: str) -> str:
    env = os.environ | variables
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)
    except OSError:
        raise FatalError(f"no C++ compiler {command[0]!r}; install g++, or set CXX") from None
    if result.returncode:
        errors = (line for line in result.stderr.splitlines() if "error" in line)
        raise FatalError(f"{command[0]} failed: {next(errors, f'status {result.returncode}')}")
    return result.stdout
