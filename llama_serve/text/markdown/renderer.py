"""Starts the renderer's process when it is first needed, and takes texts to it.

Some of Pygments' patterns take quadratic time or worse, and a match holds the GIL, so in the API
server it would stall every stream. Only a process's main thread can be interrupted in a match.
"""

import json
import subprocess
import sys
from contextlib import suppress

from llama_serve.text.fair_share import FairSemaphore


class Renderer:
    def __init__(self) -> None:
        self._turn = FairSemaphore(1)
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, text: str) -> bytes | None:
        """Return the text's blocks as JSON, or None if the process has died on it."""
        with self._turn.hold():
            if self._process and self._process.poll() is not None:
                self.close()
            process = self._process = self._process or _start()
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(text).encode() + b"\n")
                process.stdin.flush()
            if (line := process.stdout.readline()).endswith(b"\n"):
                return line
            self.close()
            return None

    def close(self) -> None:
        """End the process. It also ends by itself when this one does, as its input closes."""
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-m", __package__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the server.
    )
