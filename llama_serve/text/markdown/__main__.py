"""The renderer's process. Each line of input is a JSON string, and gets a line with its blocks."""

import json
import signal
import sys
from contextlib import suppress

from llama_serve.text.markdown.highlight import highlight
from llama_serve.text.markdown.tree import Element, as_written, to_blocks

ATTEMPT_CPU_S = 1.0


class _OutOfTime(BaseException):
    """Not an Exception, so that no library catches it."""


def render(text: str) -> list[Element]:
    """Give up the colours, and then the Markdown, if they take too long or fail."""
    for highlighter in (highlight, lambda code, _: [("", code)]):
        with suppress(_OutOfTime, Exception):
            try:
                signal.setitimer(signal.ITIMER_PROF, ATTEMPT_CPU_S)
                return to_blocks(text, highlighter)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
    return as_written(text)


def _interrupt(*_: object) -> None:
    raise _OutOfTime


def main() -> None:
    signal.signal(signal.SIGPROF, _interrupt)  # Python's regular expressions check for signals.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly if the server has gone.
    for line in sys.stdin.buffer:
        with suppress(ValueError):  # The server ended while it wrote the line.
            print(json.dumps(render(json.loads(line)), separators=(",", ":")), flush=True)


if __name__ == "__main__":
    main()
