"""The `llama-serve` command: reads the flags, then acts as the launcher or as one rank."""

import logging
import os
import sys
import textwrap
from collections.abc import Sequence

import fire
import msgspec

from llama_serve import launcher, rank
from llama_serve.errors import FatalError
from llama_serve.settings import Settings, describe_flags, make_settings


def main() -> None:
    arguments = sys.argv[1:]
    if {"-h", "--help"} & set(arguments):
        print(usage())
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("llama-serve: %(message)s"))
    log = logging.getLogger("llama_serve")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        settings = parse_flags(arguments)
        if "LOCAL_RANK" in os.environ:
            rank.run(settings)
        launcher.launch(settings, arguments)
    except FatalError as error:
        sys.exit(f"llama-serve: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def parse_flags(arguments: Sequence[str]) -> Settings:
    # fire would keep the last of a repeated flag, and read a bare one as "True".
    names = [a.partition("=")[0].lstrip("-").replace("-", "_") for a in arguments if a[:2] == "--"]
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        if argument in ("-", "--"):
            raise FatalError(f"unexpected {argument!r}; see --help")
        name = argument.removeprefix("--").replace("-", "_")
        if argument[:2] == following[:2] == "--" and name in Settings.__struct_fields__:
            raise FatalError(f"--{name} needs a value")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise FatalError(f"--{repeated[0]} is given twice")

    values: dict[str, object] = {}

    def collect(*words: str, **flags: str) -> None:
        if words:
            raise FatalError(f"unexpected {words[0]!r}; to name a model, use --model")
        values.update(flags)
        if "api_key" in flags:
            keys = flags["api_key"].strip("[]").split(",")
            values["api_key"] = [key.strip().strip("\"'") for key in keys]

    # Values stay text, or a key such as 1e5 would become a number.
    fire.Fire(fire.decorators.SetParseFn(str)(collect), list(arguments))
    return make_settings(values)


def usage() -> str:
    lines = [
        "usage: llama-serve [--flag value ...]",
        "",
        "Dashes and underscores are the same.",
        "",
    ]
    defaults = msgspec.structs.asdict(Settings())
    for name, text in describe_flags().items():
        default = f" Default: {defaults[name]}." if defaults[name] else ""
        flag = f"  --{name}".ljust(24)
        lines += textwrap.wrap(text + default, 100, initial_indent=flag, subsequent_indent=" " * 24)
    return "\n".join(lines)
