"""The `llama-serve` command: reads the flags, then acts as the launcher or as one rank."""

import difflib
import logging
import os
import sys
import textwrap
from collections.abc import Sequence
from itertools import pairwise

import fire
import msgspec

from llama_serve import launcher, llama_cpp_flags, rank
from llama_serve.errors import FatalError
from llama_serve.llama_cpp_flags import is_flag
from llama_serve.settings import Settings, describe_flags, make_settings

log = logging.getLogger("llama_serve")

LISTS = ("api_key", "cors_origins")
SWITCHES = ("eager",)  # fire reads a bare flag as "True", which is right for these alone.


def main() -> None:
    arguments = sys.argv[1:]
    is_check = arguments[:1] == ["check"]
    if {"-h", "--help"} & set(arguments) and not is_check:
        print(usage())
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("llama-serve: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        if is_check:
            from llama_serve import check  # Imports torch.

            sys.exit(check.main(arguments[1:]))
        settings = parse_flags(arguments)
        if "LOCAL_RANK" in os.environ:
            rank.run(settings)
        launcher.launch(settings, arguments)
    except FatalError as error:
        sys.exit(f"llama-serve: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def parse_flags(arguments: Sequence[str]) -> Settings:
    words, ignored = llama_cpp_flags.translate(arguments)
    _refuse_what_fire_would_misread(words)
    values: dict[str, object] = {}

    def collect(*strays: str, **flags: str) -> None:
        if strays:
            raise FatalError(f"unexpected {strays[0]!r}; to name a model, use --model")
        for name, value in flags.items():
            items = [item.strip().strip("\"'") for item in value.strip("[]").split(",")]
            values[name] = items if name in LISTS else value

    # Values stay text, or a key such as 1e5 would become a number.
    fire.Fire(fire.decorators.SetParseFn(str)(collect), words)
    settings = make_settings(values)
    # Every rank reads the flags again, so only the first process to do so speaks.
    if ignored and os.environ.get("RANK", "0") == "0" and rank.FAILURES_VARIABLE not in os.environ:
        log.info("ignoring llama-server flags with no meaning here: %s", " ".join(ignored))
    return settings


def _refuse_what_fire_would_misread(words: Sequence[str]) -> None:
    """It keeps the last of a repeated flag, reads a bare one as "True", and acts on - and --."""
    seen = set()
    for word, following in pairwise([*words, "--"]):
        if word in ("-", "--"):
            raise FatalError(f"unexpected {word!r}; see --help")
        if not is_flag(word):
            continue
        flag, equals, _ = word.partition("=")
        name = flag.lstrip("-").replace("-", "_")
        if name not in Settings.__struct_fields__:
            nearest = difflib.get_close_matches(name, Settings.__struct_fields__, n=1)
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
        "usage: llama-serve [--flag value ...]    serve a model",
        "       llama-serve check [--help]        test and time this machine's back end",
        "",
        "Dashes and underscores are the same.",
        "",
    ]
    defaults = msgspec.structs.asdict(Settings())
    for name, text in describe_flags().items():
        default = f" Default: {defaults[name]}." if defaults[name] else ""
        if also := llama_cpp_flags.RENAMED.get(name):
            default += f" Also: {also}."
        flag = f"  --{name}".ljust(24)
        lines += textwrap.wrap(text + default, 100, initial_indent=flag, subsequent_indent=" " * 24)
    return "\n".join(lines)
