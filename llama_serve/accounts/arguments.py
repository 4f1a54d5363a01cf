"""The arguments of `llama-serve keys`, `usage` and `dialogs`."""

import argparse
import math
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NoReturn, get_args

from llama_serve.accounts.periods import Period
from llama_serve.accounts.reports import DEFAULT_GROUPS, parse_groups
from llama_serve.accounts.times import parse_time
from llama_serve.errors import FatalError

DEFAULT_DATABASE = "llama_serve.db"
DEFAULT_MAX_REQUESTS = 64
UNLIMITED = "unlimited"
NEVER = "never"
ALL_MODELS = "all"
MAX_NAME_LENGTH = 200
MIN_WEIGHT, MAX_WEIGHT = 0.001, 1000

# A decimal point needs a k, M or B after it, since in many countries 1.000 is a thousand.
_NUMBER = re.compile(
    r"(\d{1,3}(?:[,_]\d{3})+|\d{1,18}|\d{1,9}\.\d{1,2}(?=[kmb]))([kmb]?)", re.ASCII
)
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_DURATION = re.compile(r"(\d{1,5})([hd])", re.ASCII)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # The message quotes stray words, and one may be a URL with a password.
        message = re.sub(r"(://[^:/\s]*:)\S*@", r"\1***@", message)
        raise FatalError(f"{message}; see {self.prog} --help")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="llama-serve")
    commands = parser.add_subparsers(dest="command", required=True)
    keys = commands.add_parser("keys", description="Personal keys. Changes need no restart.")
    actions = keys.add_subparsers(dest="command", required=True, metavar="ACTION")

    add = _command(actions, "add", "Make a key and print it. It cannot be shown again.")
    _add_name_and_limits(add)
    add.add_argument("--key", help="import this key; - reads it from standard input")
    add.set_defaults(quota=None, max_requests=DEFAULT_MAX_REQUESTS)

    change = _command(actions, "set", "Change a key's limits.")
    _add_name_and_limits(change)
    change.add_argument("--reset", action="store_true", help="count the quota from 0 again")

    revoke = _command(actions, "revoke", "Revoke a key permanently. Its usage stays on record.")
    revoke.add_argument("name", metavar="NAME", type=_name)

    listing = _command(actions, "list", "Show each key's limits and what it has used.")
    usage = _command(commands, "usage", "Show requests and tokens, by key, model or day.")
    dialogs = _command(commands, "dialogs", "Print what --log_dialogs has kept, as JSON Lines.")
    usage.add_argument(
        "--by",
        type=_groups,
        default=DEFAULT_GROUPS,
        metavar="COLUMNS",
        help=f"any of day (UTC), key and model, with commas. Default: {','.join(DEFAULT_GROUPS)}",
    )
    for report in (listing, usage):
        report.add_argument("--json", action="store_true", help="print JSON, not a table")
    for report in (usage, dialogs):
        report.add_argument(
            "name", metavar="NAME", nargs="?", type=_name, help="show only this key"
        )
        report.add_argument(
            "--since", type=_time, metavar="TIME", help="such as 2027-01-31, in UTC"
        )
        report.add_argument("--until", type=_time, metavar="TIME", help="up to, but not including")
    return parser


def _command(group: "argparse._SubParsersAction[_Parser]", name: str, purpose: str) -> _Parser:
    parser = group.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
    parser.add_argument(
        "--database",
        metavar="URL",
        help="a file, sqlite:///FILE or postgresql://... "
        f"Default: that of --config, else {DEFAULT_DATABASE}",
    )
    parser.add_argument("--config", metavar="FILE", help="use the database of this config file")
    return parser


def _add_name_and_limits(parser: _Parser) -> None:
    parser.add_argument("name", metavar="NAME", type=_name)
    for column, options in LIMITS.items():
        name = column.removesuffix("_at")
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*spellings, dest=column, default=argparse.SUPPRESS, **options)


def _name(text: str) -> str:
    name = text.strip()
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise argparse.ArgumentTypeError(f"it takes 1 to {MAX_NAME_LENGTH} printable characters")
    return name


def _limit(text: str, allowed: range) -> int | None:
    if text.lower() in (UNLIMITED, "none"):
        return None
    if match := _NUMBER.fullmatch(text.strip().lower()):
        number = int(Decimal(match[1].replace(",", "")) * _SCALES[match[2]])
        if number in allowed:
            return number
    raise argparse.ArgumentTypeError(
        f"{text!r} is neither {UNLIMITED} nor a whole number from {allowed[0]} to {allowed[-1]}"
    )


def _weight(text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not MIN_WEIGHT <= weight <= MAX_WEIGHT:
        problem = f"{text!r} is not a number from {MIN_WEIGHT} to {MAX_WEIGHT}"
        raise argparse.ArgumentTypeError(problem)
    return weight


def _expiry(text: str) -> datetime | None:
    if text.lower() == NEVER:
        return None
    now = datetime.now(UTC)
    if match := _DURATION.fullmatch(text.lower()):
        time = now + timedelta(hours=int(match[1]) * (24 if match[2] == "d" else 1))
    else:
        try:
            time = parse_time(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, or 12h, 30d or {NEVER}") from None
    if time <= now:
        raise argparse.ArgumentTypeError(f"{text!r} has passed; keys revoke ends a key at once")
    return time


def _models(text: str) -> list[str] | None:
    names = [name.strip() for name in text.split(",")]
    if not all(name and name.isprintable() for name in names):
        problem = f"{text!r} is neither {ALL_MODELS} nor names with commas, such as chat,qwen*"
        raise argparse.ArgumentTypeError(problem)
    return None if text.strip().lower() == ALL_MODELS else names


def _period(text: str) -> str | None:
    if text.lower() not in (*get_args(Period), NEVER):
        raise argparse.ArgumentTypeError(f"{text!r} is not day, month or {NEVER}")
    return None if text.lower() == NEVER else text.lower()


def _time(text: str) -> datetime:
    try:
        return parse_time(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _groups(text: str) -> tuple[str, ...]:
    try:
        return parse_groups(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


# The flags of `keys add` and `keys set`, by the column that each sets.
LIMITS: dict[str, dict[str, Any]] = {
    "quota": {
        "type": lambda text: _limit(text, range(2**62)),
        "metavar": "TOKENS",
        "help": f"prompt and reply tokens together, such as 500000 or 2M. A new key: {UNLIMITED}",
    },
    "renews": {
        "type": _period,
        "metavar": "PERIOD",
        "help": f"count the quota from 0 each day or month, in UTC. A new key: {NEVER}",
    },
    "max_requests": {
        "type": lambda text: _limit(text, range(1, 2**31)),
        "metavar": "N",
        "help": f"the most requests at once, or {UNLIMITED}. A new key: {DEFAULT_MAX_REQUESTS}",
    },
    "requests_per_minute": {
        "type": lambda text: _limit(text, range(1, 2**62)),
        "metavar": "N",
        "help": f"the most requests in any minute, on each server. A new key: {UNLIMITED}",
    },
    "tokens_per_minute": {
        "type": lambda text: _limit(text, range(1, 2**62)),
        "metavar": "TOKENS",
        "help": f"refuse requests after so many in a minute on a server. A new key: {UNLIMITED}",
    },
    "weight": {
        "type": _weight,
        "metavar": "W",
        "help": "its share of a busy server, relative to other keys. A new key: 1",
    },
    "expires_at": {
        "type": _expiry,
        "metavar": "TIME",
        "help": f"such as 2027-01-31 (at 00:00 UTC), or 12h or 30d from now. A new key: {NEVER}",
    },
    "models": {
        "type": _models,
        "metavar": "NAMES",
        "help": f"the models that it may use, such as 'chat,qwen*'. A new key: {ALL_MODELS}",
    },
    "access": {
        "choices": ("models", "metrics"),
        "help": "metrics: it may only read metrics. A new key: models",
    },
}
