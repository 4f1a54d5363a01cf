"""Running `llama-serve` commands, and reading a server's command line without starting it.

This is the only file of the folder that imports from llama_serve.
"""

import contextlib
import io
import json
import multiprocessing
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import msgspec

from llama_serve.command_line import parse_flags


def settings_of(words):
    """The settings that these words give, by flag name. `models` lists each model's own."""

    def by_flag(settings):
        values = json.loads(msgspec.json.encode(settings))
        return {name: value for name, value in values.items() if name != "tables"}

    settings = parse_flags(words)
    return by_flag(settings) | {"models": [by_flag(model) for model in settings.models]}


def flag_tables():
    """For record.py alone: llama-server's names for our flags, the flags of llama-server that are
    ignored, and the config keys that a model's table does not take."""
    from llama_serve.config.file import SERVER_WIDE
    from llama_serve.config.llama_cpp_flags import IGNORED, OURS

    return OURS, IGNORED, SERVER_WIDE


def settings_of_file(folder, name, text):
    """The same for a --config file. Its folder reads FOLDER in any path."""
    (folder / name).write_text(text)
    settings = settings_of(["--config", str(folder / name)])
    return json.loads(json.dumps(settings).replace(str(folder), "FOLDER"))


class Result(NamedTuple):
    status: int | str  # A text is an error message, with which Python would exit with 1.
    stdout: str


@contextlib.contextmanager
def shell():
    """Gives `run(folder, words, stdin)`, which does as `python -m llama_serve WORDS` in a folder.

    The commands share one child process, because imports take far longer than they do.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        yield lambda folder, words, stdin="": child.submit(_run, folder, words, stdin).result()


def _run(folder, words, stdin):
    sys.argv[1:], sys.stdin = words, io.TextIOWrapper(io.BytesIO(stdin.encode()))
    status = 0
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as stdout:
        try:
            runpy.run_module("llama_serve", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    return Result(status, stdout.getvalue())
