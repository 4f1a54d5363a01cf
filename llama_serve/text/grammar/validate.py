"""Asks llguidance whether a grammar compiles, in a process that we can do without.

Some schemas overflow its stack, which cannot be caught: a long chain of references does, and so
does a tiny one with a range of integers that ends near -2**63.
"""

import contextlib
import hashlib
import json
import signal
import subprocess
import sys
import threading
import time
from functools import lru_cache
from queue import LifoQueue

from llama_serve.errors import InputError
from llama_serve.text.fair_share import FairSemaphore

TIMEOUT_S = 20
NUM_PROCESSES = 4  # at most; each starts when it is first needed, and ends when its input closes
NUM_SHARED = 2  # The other processes are kept for owners that have no check running.

_PROGRAM = """
import json, sys, llguidance
for line in sys.stdin:
    print(json.dumps(llguidance.LLMatcher.validate_grammar(json.loads(line))), flush=True)
"""


# The signals of a crash, which the same grammar would cause again.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL)


class CheckInterruptedError(InputError):
    """The checking process was killed. That says nothing of the grammar, so none is loosened."""

    def __init__(self, status: int) -> None:
        super().__init__(f"the process that checks grammars ended with status {status}; try again")


class _TimeoutError(Exception):
    """The check may be quicker on a less busy machine, so this verdict is not kept."""


class _Checker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def check(self, grammar: str) -> str:
        if self._process is None or self._process.poll() is not None:
            command, pipe = [sys.executable, "-P", "-c", _PROGRAM], subprocess.PIPE
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
            )
        process, started_at = self._process, time.monotonic()
        assert process.stdin and process.stdout
        timer = threading.Timer(TIMEOUT_S, process.kill)
        timer.start()
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(grammar).encode() + b"\n")
            process.stdin.flush()
        answer = process.stdout.readline()
        timer.cancel()
        if answer:
            first, _, rest = str(json.loads(answer)).partition("\n")
            # A regular expression's error quotes the pattern before it gives the reason.
            reason = rest.partition("\nerror:")[2].partition("\n")[0]
            return first[:300] + reason[:100]
        process.communicate()
        if time.monotonic() - started_at >= TIMEOUT_S:
            raise _TimeoutError(f"it takes more than {TIMEOUT_S} s to compile")
        if -process.returncode not in _CRASHES:
            raise CheckInterruptedError(process.returncode)
        return "it is nested too deeply, or its numbers are too large"


_TURNS = FairSemaphore(NUM_SHARED, num_spare=NUM_PROCESSES - NUM_SHARED)
_IDLE: LifoQueue[_Checker] = LifoQueue()
for _ in range(NUM_PROCESSES):
    _IDLE.put(_Checker())


def find_problem(grammar: str) -> str:
    """Empty if there is none. Raises CheckInterruptedError."""
    known = _find_verdict(hashlib.sha256(grammar.encode(errors="replace")).digest())
    if not known:
        try:
            known.append(_check(grammar))
        except _TimeoutError as error:
            return str(error)
    return known[0]


# Agents send the same tools with every request. A cache too small for them all would never hit, and
# a request may have 1,024 tools, each with a verdict on its schema, a looser one and its patterns.
@lru_cache(maxsize=32_768)
def _find_verdict(_digest: bytes) -> list[str]:
    """Return the list that holds a grammar's verdict, once there is one."""
    return []


def _check(grammar: str) -> str:
    with _TURNS.hold():
        checker = _IDLE.get()
        try:
            return checker.check(grammar)
        finally:
            _IDLE.put(checker)
