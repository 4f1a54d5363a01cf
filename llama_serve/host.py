"""The cores and the memory that this process may really use, in a container too."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
MFD_CLOEXEC = 1
M_ARENA_MAX = -8  # from glibc's malloc.h


def usable_cores() -> int:
    """Count physical cores, since a second thread on a core adds little but contention."""
    allowed = os.sched_getaffinity(0)
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(Path(topology.format(cpu))) or cpu for cpu in allowed})
    quota, _, period = _read(CGROUP / "cpu.max").partition(" ")
    return max(1, min(cores, int(quota) // int(period))) if quota.isdigit() else cores


def available_memory_bytes() -> int:
    available = psutil.virtual_memory().available
    if (limit := _read(CGROUP / "memory.max")).isdigit():
        usage = dict(line.split() for line in _read(CGROUP / "memory.stat").splitlines())
        available = min(available, int(limit) - int(usage.get("anon", 0)))
    return available


def total_memory_bytes() -> int:
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if (limit := _read(CGROUP / "memory.max")).isdigit() else total


def share_one_heap() -> None:
    """Limit malloc to one arena. glibc's default is eight a core, and each keeps its peak size."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """Give freed heap back to the system. glibc would keep a tenth of the weights' size."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def open_nameless_file() -> int:
    """Create an anonymous file in memory, and return its descriptor.

    This calls libc, because portable builds of Python lack os.memfd_create (astral-sh/uv#15081).
    """
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"llama_serve", MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
