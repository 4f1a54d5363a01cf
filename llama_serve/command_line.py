"""Reads a server's command line, the files that it names and the environment into Settings."""

import difflib
import json
import logging
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import fire
from msgspec.structs import replace

from llama_serve.config import llama_cpp_flags
from llama_serve.config.file import IDENTITY, holds_no_settings, read_settings
from llama_serve.config.key_file import read_key_file
from llama_serve.config.llama_cpp_env import Environment
from llama_serve.config.llama_cpp_flags import is_flag
from llama_serve.config.settings import FLAGS, JSON_FLAGS, LISTS, Settings
from llama_serve.errors import FatalError
from llama_serve.files.gguf_names import name_of
from llama_serve.files.on_disk import list_models

log = logging.getLogger(__name__)

# fire reads a bare flag as "True", which is right only for these switches.
SWITCHES = tuple(name for name in FLAGS if getattr(Settings(), name) is False)


def parse_flags(arguments: Sequence[str], is_quiet: bool = False) -> Settings:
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
    # Under torchrun, one rank of each node logs.
    if os.environ.get("LOCAL_RANK", "0") == "0" and not is_quiet:
        if holds_no_settings(settings.config):
            log.warning("WARNING: %s holds no settings, and so no keys or models", settings.config)
        if {*settings.api_key, *settings.metrics_key} & {*settings.admin_key}:
            log.warning("WARNING: an --admin_key is among the other keys; its holders are admins")
        if ignored:
            log.info("ignoring llama-server flags with no meaning here: %s", " ".join(ignored))
        if cache and cache.replaced:
            asked = " ".join(f"{flag} {value}" for flag, value in cache.replaced)
            log.warning("the KV cache holds %s, in place of %s", cache.description, asked)
        environment.report(settings)
    return _with_models_dir(settings) if settings.models_dir else settings


def _with_models_dir(settings: Settings) -> Settings:
    """Add a table for each model in --models_dir, unless a model of the config has its name."""
    try:
        found = list_models(Path(settings.models_dir or "").expanduser())
    except OSError as error:
        raise FatalError(f"bad --models_dir: {settings.models_dir}: {error.strerror}") from None
    tables, taken = [*settings.models], set()
    for model in tables:
        name = model.alias or name_of(Path(model.model or model.ckpt_dir or ""))
        taken |= {each.lower() for each in (name, *model.aliases)}
    blank = {name: getattr(Settings(), name) for name in IDENTITY}
    role = None if settings.names_a_model else settings.role  # as llama-server's --embeddings
    shared = replace(settings, **blank | {"role": role}, load="on_demand", tables=())
    for listed in found:
        if not str(listed.folder).isprintable():
            log.warning("--models_dir: skipping %a, whose name is not plain text", listed.name)
        elif listed.name.lower() not in taken:
            taken.add(listed.name.lower())
            tables.append(replace(shared, model=str(listed.folder), alias=listed.name))
    return replace(settings, tables=tuple(tables))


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
