"""What each management command asks of the server, and what it prints."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from llama_serve.errors import FatalError
from llama_serve.logs import escape
from llama_serve.manage.arguments import find_server, make_parser
from llama_serve.manage.client import AdminClient

_COLUMNS = {  # of `ps`: each heading, and its field
    "id": "id",
    "key": "key",
    "address": "address",
    "model": "model",
    "state": "state",
    "age": "age_s",
    "queued": "queue_s",
    "prompt": "prompt_tokens",
    "processed": "processed_tokens",
    "reply": "completion_tokens",
}


class _Listing(msgspec.Struct):
    requests: list[dict[str, Any]]


class _Done(msgspec.Struct):
    success: bool


class _Reloaded(msgspec.Struct):
    changes: list[str]


def main(arguments: Sequence[str]) -> int:
    name, *rest = arguments
    command, purpose = COMMANDS[name]
    flags = make_parser(name, purpose).parse_args(rest)
    lines = list(command(find_server(flags), flags))
    try:
        print("\n".join(map(escape, lines)), flush=True)
    except BrokenPipeError:  # as under `| head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _ps(server: AdminClient, flags: argparse.Namespace) -> Iterator[str]:
    requests = server.call("/admin/requests", _Listing).requests
    if flags.json:
        yield json.dumps(requests)
        return
    rows = ([_cell(request.get(field)) for field in _COLUMNS.values()] for request in requests)
    table = [[*_COLUMNS], *rows]
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    for cells in table:
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.1f}s"
    return "-" if value is None else escape(str(value))


def _cancel(server: AdminClient, flags: argparse.Namespace) -> Iterator[str]:
    if not (flags.id.isascii() and flags.id.isalnum()):
        raise FatalError("bad ID; take it from llama-serve ps")
    server.call(f"/admin/requests/{flags.id}/cancel", _Done, {})
    yield f"cancelled {flags.id}"


def _load(server: AdminClient, flags: argparse.Namespace) -> Iterator[str]:
    server.call("/models/load", _Done, {"model": flags.model, "wait": True}, is_slow=True)
    yield f"loaded {flags.model}"


def _unload(server: AdminClient, flags: argparse.Namespace) -> Iterator[str]:
    body = {"model": flags.model, "force": flags.force, "wait": True}
    server.call("/models/unload", _Done, body, is_slow=True)
    yield f"unloaded {flags.model}"


def _reload(server: AdminClient, flags: argparse.Namespace) -> Iterator[str]:
    changes = server.call("/admin/reload", _Reloaded, {"wait": True}, is_slow=True).changes
    yield from changes or ["nothing has changed"]


# By name: the function that yields the command's lines, and its purpose.
COMMANDS: dict[str, tuple[Callable[[AdminClient, argparse.Namespace], Iterator[str]], str]] = {
    "ps": (_ps, "List the requests that a running server is answering, oldest first."),
    "cancel": (_cancel, "End a request. Its key is charged for what it has had."),
    "load": (_load, "Load a model that the server's config names, and wait until it is ready."),
    "unload": (_unload, "Unload a model once its requests have finished, and wait for that."),
    "reload": (_reload, "Have the server read its config again, and print what changed."),
}
