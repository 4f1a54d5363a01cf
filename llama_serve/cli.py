"""The `llama-serve` command: reads the flags, then acts as the launcher or as one rank."""

import difflib
import json
import logging
import os
import sys
import textwrap
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import fire
from msgspec.structs import asdict, replace

from llama_serve import __version__, logs, manage
from llama_serve.config import llama_cpp_flags
from llama_serve.config.file import read_settings
from llama_serve.config.key_file import read_key_file
from llama_serve.config.llama_cpp_env import Environment
from llama_serve.config.llama_cpp_flags import is_flag
from llama_serve.config.settings import FLAGS, JSON_FLAGS, LISTS, TOPICS, Settings, describe_flags
from llama_serve.errors import FatalError
from llama_serve.launch import launcher, rank

log = logging.getLogger("llama_serve")

# fire reads a bare flag as "True", which is right only for these switches.
SWITCHES = tuple(name for name in FLAGS if getattr(Settings(), name) is False)
ACCOUNT_COMMANDS = ("keys", "usage", "dialogs")


def main() -> None:
    arguments = sys.argv[1:]
    command = next(iter(arguments), "")
    has_own_help = command in ("check", *ACCOUNT_COMMANDS, *manage.COMMANDS)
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
        if command in ACCOUNT_COMMANDS:
            from llama_serve.accounts import command as accounts  # Imports SQLAlchemy.

            sys.exit(accounts.main(arguments))
        if command in manage.COMMANDS:
            sys.exit(manage.main(arguments))
        if "LOCAL_RANK" in os.environ:
            settings = rank.settings_of_first_start(partial(_begin, arguments))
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
    return settings


def parse_flags(arguments: Sequence[str]) -> Settings:
    """Return the settings that the flags, the files they name and the environment give."""
    words, ignored, cache = llama_cpp_flags.translate(arguments)
    _refuse_what_fire_would_misread(words)
    values: dict[str, object] = {}

    def collect(*strays: str, **flags: str) -> None:
        if strays:
            raise FatalError(f"unexpected {strays[0]!r}; to name a model, use --model")
        values.update(flags)
        values.update({name: _parse_json(name, flags[name]) for name in flags.keys() & JSON_FLAGS})

    # Values stay text, or a key such as 1e5 would become a number.
    fire.Fire(fire.decorators.SetParseFn(str)(collect), words)
    environment = Environment(os.environ)
    settings = _with_all_keys(read_settings(values, environment.defaults), environment)
    if os.environ.get("LOCAL_RANK", "0") == "0":  # Under torchrun, one rank of each node logs.
        if ignored:
            log.info("ignoring llama-server flags with no meaning here: %s", " ".join(ignored))
        if cache and cache.replaced:
            asked = " ".join(f"{flag} {value}" for flag, value in cache.replaced)
            log.warning("the KV cache holds %s, in place of %s", cache.description, asked)
        environment.report(settings)
    return settings


def _with_all_keys(settings: Settings, environment: Environment) -> Settings:
    """Add the keys of --api_key_file and of the environment to `api_key`."""
    keys = settings.api_key
    if settings.api_key_file:
        try:
            keys += read_key_file(settings.api_key_file)
        except FatalError as error:
            raise FatalError(f"bad --api_key_file: {error}") from None
    keys += environment.read_keys(has_other_keys=bool(keys or settings.database))
    tables = tuple(replace(model, api_key=keys) for model in settings.tables)
    return replace(settings, api_key=keys, tables=tables)


def _parse_json(name: str, text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FatalError(f"bad --{name}: it is not valid JSON: {error}") from None


def _refuse_what_fire_would_misread(words: Sequence[str]) -> None:
    """fire keeps the last of a repeated flag, reads a bare one as "True", and obeys - and --."""
    seen = set()
    for word, following in pairwise([*words, "--"]):
        if word in ("-", "--"):
            raise FatalError(f"unexpected {word!r}; see --help")
        if not is_flag(word):
            continue
        flag, equals, _ = word.partition("=")
        name = flag.lstrip("-").replace("-", "_")
        if name not in FLAGS:
            nearest = difflib.get_close_matches(name, FLAGS, n=1)
            hint = f"did you mean --{nearest[0]}?" if nearest else "see --help"
            raise FatalError(f"unknown flag {flag}; {hint}")
        if not equals and is_flag(following) and name not in SWITCHES:
            raise FatalError(f"--{name} needs a value")
        if name in seen:
            hint = "; separate the values with commas" if name in LISTS else ""
            raise FatalError(f"--{name} is given twice{hint}")
        seen.add(name)


def usage() -> str:
    lines = [
        "usage: llama-serve [--flag value ...]    serve a model, or those in --config",
        "       llama-serve check [--help]        test and time this machine's back end",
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
