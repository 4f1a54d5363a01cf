"""The `llama-serve` command: reads the flags, then acts as the launcher or as one rank."""

import logging
import os
import sys
import textwrap
from collections.abc import Sequence
from functools import partial

from msgspec.structs import asdict, replace

from llama_serve import __version__, logs, manage, plan
from llama_serve.command_line import parse_flags
from llama_serve.config import llama_cpp_flags
from llama_serve.config.settings import TOPICS, Settings, describe_flags
from llama_serve.errors import FatalError
from llama_serve.launch import launcher, rank

log = logging.getLogger("llama_serve")

ACCOUNT_COMMANDS = ("keys", "usage", "dialogs")


def main() -> None:
    arguments = sys.argv[1:]
    command = next(iter(arguments), "")
    has_own_help = command in ("check", "plan", *ACCOUNT_COMMANDS, *manage.COMMANDS)
    if {"-h", "--help"} & set(arguments) and not has_own_help:
        print(usage())
        return
    if "--version" in arguments:
        print(f"llama-serve {__version__}")
        return
    logs.start_log()
    try:
        if command == "check":
            from llama_serve import check  # Imports torch.

            sys.exit(check.main(arguments[1:]))
        if command == "plan":
            sys.exit(plan.main(arguments[1:]))
        if command in ACCOUNT_COMMANDS:
            from llama_serve.accounts import command as accounts  # Imports SQLAlchemy.

            sys.exit(accounts.main(arguments))
        if command in manage.COMMANDS:
            sys.exit(manage.main(arguments))
        if "LOCAL_RANK" in os.environ:
            settings = rank.last_accepted_settings(partial(_begin, arguments))
            logs.set_format(settings.log_format)  # A restart skips `_begin`.
            rank.run(settings)
        launcher.launch(_begin(arguments), arguments)
    except FatalError as error:
        sys.exit(logs.error_line(str(error)))
    except KeyboardInterrupt:
        sys.exit(130)


def _begin(arguments: Sequence[str]) -> Settings:
    """Read the settings, and log the start. A restart of the ranks does neither."""
    with logs.deferred():
        settings = parse_flags(arguments)
        logs.set_format(settings.log_format)
    if os.environ.get("RANK", "0") == "0":
        log.info("version %s is starting", __version__)
    return replace(settings, arguments=tuple(map(os.fsencode, arguments)))


def usage() -> str:
    lines = [
        "usage: llama-serve [--flag value ...]    serve a model, or those in --config",
        "       llama-serve check [--help]        test and time this machine's back end",
        "       llama-serve plan [--help]         show what each rank would hold, and what fits",
        "       llama-serve keys [--help]         add, list, change and revoke personal keys",
        "       llama-serve usage [--help]        show the tokens that each key has used",
        "       llama-serve dialogs [--help]      export the dialog log as JSON Lines",
        "       llama-serve ps | cancel ID        list a running server's requests, or end one",
        "       llama-serve load | unload MODEL   load or unload a model of a running server",
        "       llama-serve reload                have a running server read its config again",
        "       llama-serve --help | --version",
        "",
        "Dashes and underscores are the same. Keep secrets in --config, where ps cannot show them.",
        "Most of llama-server's flags and LLAMA_* variables work too. A switch needs no value.",
    ]
    defaults = asdict(Settings())
    for name, text in describe_flags().items():
        if name in TOPICS:
            lines += ["", f"{TOPICS[name]}:"]
        default = f" Default: {defaults[name]}." if defaults[name] else ""
        if also := llama_cpp_flags.RENAMED.get(name):
            default += f" Also: {also}."
        flag = f"  --{name}".ljust(26)
        lines += textwrap.wrap(
            text + default,
            100,
            initial_indent=flag,
            subsequent_indent=" " * 26,
            break_on_hyphens=False,  # A flag's name stays whole.
        )
    return "\n".join(lines)
