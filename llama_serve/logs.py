"""Every process's output on stderr: log lines, and progress bars on a terminal."""

import json
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from logging.handlers import BufferingHandler

MAX_WAITING_LINES = 4096
FLUSH_S = 0.5
PREFIX = "llama-serve: "
FORMAT_VARIABLE = "LLAMA_SERVE_LOG_FORMAT"  # carries --log_format to every child process


def start_log(never_waits: bool = False) -> None:
    """Log to stderr. With `never_waits`, a thread writes the lines; see `flush_log`."""
    _fill_closed_streams()
    handler = _BackgroundHandler() if never_waits else logging.StreamHandler()
    handler.setFormatter(_Formatter())
    # Only the API server takes over the root logger. In the other processes, torch's loggers
    # have handlers of their own, and would print each line twice.
    logging.getLogger(None if never_waits else "llama_serve").addHandler(handler)
    logging.getLogger("llama_serve").setLevel(logging.INFO)


def set_format(log_format: str) -> None:
    """Apply --log_format to this process, and to those that it starts from now on."""
    os.environ[FORMAT_VARIABLE] = log_format


@contextmanager
def deferred() -> Iterator[None]:
    """Hold back the lines of the block until it ends, so that it can still choose their format."""
    logger, holder = logging.getLogger("llama_serve"), BufferingHandler(sys.maxsize)
    handlers, logger.handlers = logger.handlers, [holder]
    try:
        yield
    finally:
        logger.handlers = handlers
        for record in holder.buffer:
            for handler in handlers:
                handler.handle(record)


def error_line(reason: str) -> str:
    """The last line of a process that fails, for the caller to print."""
    return _line(logging.ERROR, f"error: {reason}") if _is_json() else f"{PREFIX}error: {reason}"


def flush_log() -> None:
    """Wait up to FLUSH_S for the queued lines to be written."""
    for handler in logging.getLogger().handlers:
        handler.flush()


def is_watched() -> bool:
    """Whether stderr is a terminal."""
    return os.isatty(2)


def progress(steps: range, what: str) -> Iterable[int]:
    if not is_watched() or _is_json():
        return steps
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # tqdm's monitor thread would outlast the bar.
    tqdm.set_lock(threading.RLock())  # tqdm's default lock leaves a file in /dev/shm.
    form = "{l_bar}{bar}| {remaining} left"
    # The size is fixed, since tqdm draws nothing on a terminal that reports none.
    return tqdm(steps, PREFIX + what, leave=False, bar_format=form, ncols=72, nrows=24)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _fill_closed_streams() -> None:
    """Open /dev/null in place of any closed standard stream.

    After `2>&-`, the next socket would become descriptor 2, and get what is meant for stderr.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    sys.stdout = sys.stdout or os.fdopen(1, "w")
    sys.stderr = sys.stderr or os.fdopen(2, "w")


def escape(text: str) -> str:
    """Escape control characters, so that no text can forge a line or drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _is_json() -> bool:
    return os.environ.get(FORMAT_VARIABLE) == "json"


def _line(level: int, message: str) -> str:
    return _Formatter().format(logging.LogRecord("llama_serve", level, "", 0, message, None, None))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """In JSON, a record's `facts`, given with `extra=`, become fields."""
        text = super().format(record)  # This also fills in `message` and `exc_text`.
        if not _is_json():
            return text
        logged_at = datetime.fromtimestamp(record.created, UTC)
        fields = {
            "time": logged_at.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": record.message,
            **getattr(record, "facts", {}),
        }
        return json.dumps(fields | ({"traceback": record.exc_text} if record.exc_text else {}))

    def formatMessage(self, record: logging.LogRecord) -> str:
        return PREFIX + escape(record.message)


class _BackgroundHandler(logging.Handler):
    """Writes lines from a thread of its own, and drops them when too many are waiting.

    A pipe that nobody reads, or a terminal after Ctrl-S, then blocks no request.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(MAX_WAITING_LINES)
        self._num_lost = 0
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        text = f"{self.format(record)}\n"
        if self._num_lost:
            lost = f"{count(self._num_lost, 'line')} lost: stderr was not being read"
            text = f"{_line(logging.WARNING, lost)}\n{text}"
        try:
            self._lines.put_nowait(text)
            self._num_lost = 0
        except queue.Full:
            self._num_lost += 1

    def flush(self) -> None:
        deadline = time.monotonic() + FLUSH_S
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _write(self) -> None:
        while True:
            data = self._lines.get().encode(errors="backslashreplace")
            with suppress(OSError):  # a closed pipe, or a full disk
                while data:
                    data = data[os.write(2, data) :]
            self._lines.task_done()
