"""Usage over HTTP: a person's own, with their limits, and everyone's for an admin.

A server without --database must not load SQLAlchemy, so this module imports the database late.
"""

import contextlib
import logging
import re
import threading
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, TypeVar

import flask

from llama_serve.accounts.periods import start_of
from llama_serve.accounts.times import parse_time
from llama_serve.api.http.auth import for_admins
from llama_serve.api.http.body import Json, json_response
from llama_serve.api.http.errors import ApiError
from llama_serve.api.http.settings import current_settings
from llama_serve.errors import FatalError, InputError

if TYPE_CHECKING:
    from llama_serve.accounts.account import Account
    from llama_serve.accounts.reports import Row, Selection

DEFAULT_DAYS = 31  # enough for the whole of a monthly quota's period
MAX_REPORTS = 2  # at once; each has a connection of its own
_LIMITS = (
    *("quota", "renews", "max_requests", "requests_per_minute", "tokens_per_minute"),
    *("weight", "expires_at", "models", "access"),
)
_Value = TypeVar("_Value")

_report_places = threading.Semaphore(MAX_REPORTS)
log = logging.getLogger(__name__)
routes = flask.Blueprint("usage", __name__)


@routes.get("/v1/usage")
def own_usage() -> flask.Response:
    database = _database()
    account: Account | None = flask.g.get("account")
    if not account:
        raise ApiError(
            403,
            "Usage is kept for each personal key, and this key is not one; an admin sees all "
            "usage at /admin/usage",
        )
    key, activity = account.key, account.activity()
    taken = {
        "quota": account.num_used,
        "max_requests": activity.num_running,
        "requests_per_minute": activity.num_requests,
        "tokens_per_minute": activity.num_tokens,
    }
    limits = {name: getattr(key, name) for name in _LIMITS}
    remaining = {
        name: None if limits[name] is None else max(limits[name] - amount, 0)
        for name, amount in taken.items()
    }
    head = {"key": key.name, "used": account.num_used, "renews_at": key.renews_at}
    report = _report(database, key.digest, allowed=("day", "model"), default=("day", "model"))
    return json_response(head | {"limits": limits, "remaining": remaining} | report)


@routes.get("/admin/usage")
@for_admins
def all_usage() -> flask.Response:
    report = _report(_database(), None, allowed=("day", "key", "model"), default=("day", "key"))
    return json_response(report)


def _database() -> str:
    if not (database := current_settings().database):
        raise ApiError(501, "This server keeps no record of usage. Start it with `--database`")
    return database


def _report(
    database: str, key_digest: str | None, allowed: Sequence[str], default: Sequence[str]
) -> Json:
    """Answer the query's `by`, `since` and `until`, for one key or else for all."""
    from llama_serve.accounts import reports

    if unknown := flask.request.args.keys() - {"by", "since", "until"}:
        raise InputError(f"{min(unknown)}: no such parameter; there are by, since and until")
    groups = _parameter("by", lambda text: reports.parse_groups(text, allowed)) or default
    since, until = _parameter("since", _parse_time), _parameter("until", _parse_time)
    if not since and not until:
        since = start_of("day", datetime.now(UTC)) - timedelta(days=DEFAULT_DAYS - 1)
    rows = _read(database, reports.Selection(None, since, until, key_digest), groups)
    total = {name: sum(row[name] for row in rows) for name in reports.TOTALS}
    return {"since": since, "until": until, "total": total, "usage": rows}


def _read(location: str, selection: "Selection", groups: Sequence[str]) -> "list[Row]":
    """Query as the `usage` command does, so that a slow report takes no connection from charges."""
    from llama_serve.accounts import reports
    from llama_serve.accounts.database import TIMEOUT_S, Database
    from llama_serve.api.core.charging import NoDatabaseError

    if not _report_places.acquire(timeout=TIMEOUT_S):
        raise ApiError(503, "The server is busy with other reports of usage; try again")
    try:
        with (
            contextlib.closing(Database(location, must_exist=True)) as database,
            database.reading() as connection,
        ):
            return reports.usage(connection, selection, groups)
    except FatalError as error:
        log.error("cannot read the usage: %s", error)
        raise NoDatabaseError from None
    finally:
        _report_places.release()


def _parameter(name: str, parse: Callable[[str], _Value]) -> _Value | None:
    text = flask.request.args.get(name)
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None


def _parse_time(text: str) -> datetime:
    """In a query, the + before a time zone arrives as a space."""
    return parse_time(re.sub(r"(?<=:\d\d) (?=\d\d(:?\d\d)?$)", "+", text))
