"""Compiles the kernels for the processor at hand, once, into the user's cache."""

import hashlib
import logging
import os
import platform
import shlex
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

from llama_serve.errors import FatalError
from llama_serve.parallel.step import BLOCK_SIZE

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
FLAGS = "-std=c++17 -O3 -ffp-contract=fast -fno-math-errno -fPIC -fvisibility=hidden -pthread"
# For AMD's Zen, GCC splits some multiply-adds, and rounding would then follow a tile's height.
FLAGS += " --param=avoid-fma-max-bits=0"
NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"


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
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                log.info("compiling the CPU kernels for this processor, once")
                unfinished = library.with_suffix(".part")
                _compile([*command, "-shared", str(SOURCES / "library.cpp"), "-o", str(unfinished)])
                unfinished.replace(library)
    return library


def _compile(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError:
        raise FatalError(f"no C++ compiler {command[0]!r}; install g++, or set CXX") from None
    if result.returncode:
        errors = (line for line in result.stderr.splitlines() if "error" in line)
        raise FatalError(f"{command[0]} failed: {next(errors, f'status {result.returncode}')}")
    return result.stdout
