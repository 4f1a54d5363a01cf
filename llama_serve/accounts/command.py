"""`llama-serve keys`, `usage` and `dialogs`. Results go to stdout, and remarks to stderr."""

import argparse
import contextlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from llama_serve.accounts import keys, reports
from llama_serve.accounts.arguments import (
    ALL_MODELS,
    DEFAULT_DATABASE,
    LIMITS,
    NEVER,
    UNLIMITED,
    make_parser,
)
from llama_serve.accounts.database import Database
from llama_serve.accounts.reports import Row, Selection
from llama_serve.accounts.times import format_time
from llama_serve.config.file import read_settings
from llama_serve.encoding import decode_text
from llama_serve.errors import FatalError

_KEY_COLUMNS = ("name", "quota", "used", "max_requests", "created_at", "revoked_at")
# A table has one of these only if some key departs from the default, which keeps it narrow.
_OPTIONAL_KEY_COLUMNS = (
    *("renews", "renews_at", "requests_per_minute", "tokens_per_minute"),
    *("weight", "expires_at", "models", "access"),
)
_IF_NULL = {
    **dict.fromkeys(("quota", "max_requests"), UNLIMITED),
    **dict.fromkeys(("requests_per_minute", "tokens_per_minute"), UNLIMITED),
    **dict.fromkeys(("renews", "expires_at"), NEVER),
    "models": ALL_MODELS,
    "key": "(--api_key)",
}


def main(arguments: Sequence[str]) -> int:
    flags = make_parser().parse_args(arguments)
    database = Database(_location(flags), must_exist=flags.command != "add")
    with contextlib.closing(database):
        try:
            _COMMANDS[flags.command](database, flags)
            sys.stdout.flush()
        except BrokenPipeError:  # as under `| head`; Python would flush again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
    return 0


def _location(flags: argparse.Namespace) -> str:
    if flags.database is not None:
        return str(flags.database)
    if flags.config is None:
        return DEFAULT_DATABASE
    if database := read_settings({"config": flags.config}).database:
        return database
    raise FatalError(f'{flags.config} names no database; add database = "sqlite:///team.db"')


def _add(database: Database, flags: argparse.Namespace) -> None:
    secret = keys.new_secret() if flags.key is None else _imported(flags.key)
    with database.writing() as connection:
        keys.add(connection, flags.name, secret.encode(), **_limits(flags))
    print(secret)
    if flags.database is None and flags.config is None:
        print(f"llama-serve: serve with --database {database.name} to use it", file=sys.stderr)


def _imported(given: str) -> str:
    text = decode_text(sys.stdin.buffer.read(), "surrogateescape") if given == "-" else given
    secret = text.strip()
    if not secret or not secret.isprintable():
        raise FatalError("bad --key: it must be one line of printable characters")
    return secret


def _limits(flags: argparse.Namespace) -> dict[str, Any]:
    return {column: getattr(flags, column) for column in LIMITS if column in flags}


def _set(database: Database, flags: argparse.Namespace) -> None:
    values = _limits(flags)
    if flags.reset:
        values["used"] = 0
    if not values:
        raise FatalError("nothing to set; give --reset, or a limit from keys set --help")
    with database.writing() as connection:
        keys.change(connection, flags.name, **values)


def _revoke(database: Database, flags: argparse.Namespace) -> None:
    with database.writing() as connection:
        keys.change(connection, flags.name, revoked_at=datetime.now(UTC))


def _list(database: Database, flags: argparse.Namespace) -> None:
    with database.reading() as connection:
        found = keys.list_all(connection)
    columns = [*_KEY_COLUMNS]
    for column in _OPTIONAL_KEY_COLUMNS:
        default = keys.Key._field_defaults.get(column)
        if flags.json or any(getattr(key, column) != default for key in found):
            columns.append(column)
    rows = [{column: getattr(key, column) for column in columns} for key in found]
    _print(rows, columns, flags.json)


def _usage(database: Database, flags: argparse.Namespace) -> None:
    with database.reading() as connection:
        rows = reports.usage(connection, Selection(flags.name, flags.since, flags.until), flags.by)
    _print(rows, (*flags.by, *reports.TOTALS), flags.json)


def _dialogs(database: Database, flags: argparse.Namespace) -> None:
    selection = Selection(flags.name, flags.since, flags.until)
    with database.reading() as connection:
        for row in reports.logged_dialogs(connection, selection):
            print(_as_json(row))


def _print(rows: Sequence[Row], columns: Sequence[str], as_json: bool) -> None:
    if as_json:
        print(_as_json(rows))
        return
    table = [columns, *([_cell(column, row[column]) for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    for cells in table:
        print("  ".join(map(str.ljust, cells, widths)).rstrip())


def _cell(column: str, value: object) -> str:
    if isinstance(value, datetime):
        return format_time(value)
    if isinstance(value, list):
        return ",".join(value)
    if isinstance(value, float):
        return f"{value:g}"
    return _IF_NULL.get(column, "-") if value is None else str(value)


def _as_json(value: object) -> str:
    """Encode in ASCII, since some readers would end a line at U+2028."""
    return json.dumps(value, default=datetime.isoformat)


_COMMANDS = {
    "add": _add,
    "set": _set,
    "revoke": _revoke,
    "list": _list,
    "usage": _usage,
    "dialogs": _dialogs,
}
