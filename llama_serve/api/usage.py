"""Usage over HTTP: a person's own, with their limits, and everyone's for an admin.

A server without --database must not load SQLAlchemy, so this module imports `accounts` late.
"""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, TypeVar

import flask

from llama_serve.accounts.periods import start_of
from llama_serve.accounts.times import parse_time
from llama_serve.api.http.auth import for_admins
from llama_serve.api.http.body import Json, json_response
from llama_serve.api.http.errors import ApiError
from llama_serve.errors import InputError

if TYPE_CHECKING:
    from llama_serve.accounts.account import Account
    from llama_serve.api.core.charging import Billing

DEFAULT_DAYS = 31  # enough for the whole of a monthly quota's period
_LIMITS = (
    *("quota", "renews", "max_requests", "requests_per_minute", "tokens_per_minute"),
    *("weight", "expires_at", "models", "access"),
)
_Value = TypeVar("_Value")

routes = flask.Blueprint("usage", __name__)


@routes.get("/v1/usage")
def own_usage() -> flask.Response:
    billing = _billing()
    account: Account | None = flask.g.account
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
    report = _report(billing, key.digest, allowed=("day", "model"), default=("day", "model"))
    return json_response(head | {"limits": limits, "remaining": remaining} | report)


@routes.get("/admin/usage")
@for_admins
def all_usage() -> flask.Response:
    report = _report(_billing(), None, allowed=("day", "key", "model"), default=("day", "key"))
    return json_response(report)


def _billing() -> "Billing":
    billing: Billing | None = flask.g.get("billing")
    if not billing:
        raise ApiError(501, "This server keeps no record of usage. Start it with `--database`")
    return billing


def _report(
    billing: "Billing", key_digest: str | None, allowed: Sequence[str], default: Sequence[str]
) -> Json:
    """Answer the query's `by`, `since` and `until`, for one key or else for all."""
    from llama_serve.accounts import reports

    if unknown := flask.request.args.keys() - {"by", "since", "until"}:
        raise InputError(f"{min(unknown)}: no such parameter; there are by, since and until")
    groups = _parameter("by", lambda text: reports.parse_groups(text, allowed)) or default
    since, until = _parameter("since", parse_time), _parameter("until", parse_time)
    if not since and not until:
        since = start_of("day", datetime.now(UTC)) - timedelta(days=DEFAULT_DAYS - 1)
    rows = billing.usage(reports.Selection(None, since, until, key_digest), groups)
    total = {name: sum(row[name] for row in rows) for name in reports.TOTALS}
    return {"since": since, "until": until, "total": total, "usage": rows}


def _parameter(name: str, parse: Callable[[str], _Value]) -> _Value | None:
    text = flask.request.args.get(name)
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None
