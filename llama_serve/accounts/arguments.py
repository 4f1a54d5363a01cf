"""The arguments of `llama-serve keys`, `usage` and `dialogs`."""

import argparse
import re
from datetime import UTC, datetime
from decimal import Decimal
from typing import NoReturn

from llama_serve.errors import FatalError

DEFAULT_DATABASE = "llama_serve.db"
DEFAULT_MAX_REQUESTS = 64
UNLIMITED = "unlimited"
MAX_NAME_LENGTH = 200

# A decimal point needs a k, M or B after it, since in many countries 1.000 is a thousand.
_NUMBER = re.compile(
    r"(\d{1,3}(?:[,_]\d{3})+|\d{1,18}|\d{1,9}\.\d{1,2}(?=[kmb]))([kmb]?)", re.ASCII
)
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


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
    usage = _command(commands, "usage", "Show requests and tokens, by key and model.")
    dialogs = _command(commands, "dialogs", "Print what --log_dialogs has kept, as JSON Lines.")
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
    parser.add_argument(
        "--quota",
        type=lambda text: _limit(text, range(2**62)),
        metavar="TOKENS",
        default=argparse.SUPPRESS,
        help=f"prompt and reply tokens together, such as 500000 or 2M. A new key: {UNLIMITED}",
    )
    parser.add_argument(
        "--max_requests",
        "--max-requests",
        type=lambda text: _limit(text, range(1, 2**31)),
        metavar="N",
        default=argparse.SUPPRESS,
        help=f"the most requests at once, or {UNLIMITED}. A new key: {DEFAULT_MAX_REQUESTS}",
    )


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


def _time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        hint = "write 2027-01-31 or 2027-01-31T09:00+01:00"
        raise argparse.ArgumentTypeError(f"{text!r} is not a time; {hint}") from None
