"""Combines the flags and the --config file into Settings: the server's, and each model's own.

Settings come in layers, each of which overrides those before it: defaults from the environment, the
file's top level, the flags, and a model's own table.
"""

import difflib
import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from llama_serve.config.lora_flags import split_adapters, split_scale
from llama_serve.config.settings import (
    FLAGS,
    LISTS,
    LORA_FLAGS,
    ROPE_FLAGS,
    SYNONYMS,
    Settings,
    make_settings,
)
from llama_serve.encoding import read_text
from llama_serve.errors import FatalError, first_line

Values = dict[str, Any]

# These say which model it is, so a table does not inherit them.
IDENTITY = (
    "model",
    "ckpt_dir",
    "tokenizer_path",
    "alias",
    "aliases",
    "role",
    "upstreams",
    "mmproj",
    "draft_model",
    *LORA_FLAGS,
)
SERVER_WIDE = frozenset(
    """
    config ranks pipeline host port api_key api_key_file database log_dialogs share_cache
    cors_origins register registration_secret advertise_url memory_fraction request_timeout
    collective_timeout startup_timeout max_restarts shutdown_timeout max_queue read_timeout
    allowed_hosts quiet tensor_parallel_size offline hf_token ui slots admin_key metrics_key
    log_format models_dir models_max image_hosts
    """.split()  # noqa: SIM905
)
# These say how to load a model, so they are errors in a table that has upstreams.
FOR_LOADING = frozenset(
    """
    ckpt_dir tokenizer_path chat_template chat_template_file device dtype quantize backend eager
    threads max_batch_size kv_cache_tokens state_cache_mib draft_tokens no_mtp reasoning_budget
    kv_dtype cpu_moe n_cpu_moe mmproj no_mmproj mmproj_device image_max_tokens
    draft_model model_draft tensor_split
    """.split()  # noqa: SIM905
).union(ROPE_FLAGS, LORA_FLAGS)
TOP_KEYS = (*(name for name in FLAGS if name != "config"), "models")
TABLE_KEYS = (*(name for name in FLAGS if name not in {*SERVER_WIDE, "alias"}), "enabled")
NEEDS = {"log_dialogs": "database", "register": "registration_secret", "advertise_url": "register"}

_RELATIVE_SQLITE = re.compile(r"(sqlite(?:\+\w+)?:///|(?![\w+]+:))(?!/|~|:memory:|file:)(.+)")


def read_settings(flags: Mapping[str, object], defaults: Values | None = None) -> Settings:
    """`flags` are the command line's values, as text, by their names in Settings.

    `defaults` is a layer from `read_layer`, for what neither the flags nor the file give.
    """
    given, defaults = read_layer(flags, "--", None), defaults or {}
    if "config" in given:
        path = Path(given["config"]).expanduser()
        try:
            settings = _with_file(given, defaults, path)
        except FatalError as error:
            raise FatalError(f"{path}: {error}") from None
    else:
        settings = make_settings(_with_defaults(given, defaults, has_tables=False))
    if settings.upstreams and (settings.lora or settings.lora_scaled):
        raise FatalError("--lora has no effect beside --upstreams; set it on those servers")
    if settings.mmproj and not settings.mmproj_is_optional:
        if settings.upstreams:
            raise FatalError("--mmproj has no effect beside --upstreams; set it on those servers")
        if settings.models_dir and not settings.names_a_model:
            raise FatalError("--mmproj belongs to one model; name that in --model")
    if settings.draft_model and settings.upstreams:
        raise FatalError("--draft_model has no effect beside --upstreams; set it on those servers")
    if settings.draft_model and settings.models_dir and not settings.names_a_model:
        raise FatalError("--draft_model belongs to one model; name that in --model")
    for name, needed in NEEDS.items():
        if getattr(settings, name) and not getattr(settings, needed):
            raise FatalError(f"--{name} needs --{needed}")
    return settings


def _with_defaults(given: Values, defaults: Values, has_tables: bool) -> Values:
    """A default adds no model beside the file's tables, and renames no upstream's model.

    As in llama-server, a default --models_dir counts only if nothing else names a model.
    """
    hidden = IDENTITY if has_tables else ("model",) if given.get("upstreams") else ()
    shown = {key: value for key, value in defaults.items() if key not in hidden}
    if has_tables or (shown.keys() | given.keys()) & {"model", "ckpt_dir", "upstreams"}:
        shown.pop("models_dir", None)
    if shown.keys() & ROPE_FLAGS:
        shown["rope_is_optional"] = True
    if "mmproj" in shown:
        shown["mmproj_is_optional"] = True
    return overlay(shown, given)


def _with_file(flags: Values, defaults: Values, path: Path) -> Settings:
    folder = path.absolute().parent
    top = _known_keys(_read_file(path), TOP_KEYS, "")
    tables = top.pop("models", {})
    if not isinstance(tables, dict):
        raise FatalError("models must hold one table for each model, as in [models.chat]")
    top = _with_defaults(overlay(read_layer(top, "", folder), flags), defaults, bool(tables))
    settings = make_settings(top)
    if not tables:
        return settings

    if not settings.names_a_model and (strays := [key for key in IDENTITY if key in top]):
        raise FatalError(f"{strays[0]} belongs to one model; give it in that model's table")
    models = [settings] if settings.names_a_model else []
    shared = {key: value for key, value in top.items() if key not in IDENTITY}
    for name, table in tables.items():
        if own := _read_table(name, table, folder):
            models.append(make_settings(overlay(shared, own)))
    if not (models or settings.takes_members or settings.models_dir):
        raise FatalError("no model is enabled")
    _refuse_clashes(models)
    return msgspec.structs.replace(settings, tables=tuple(models))


def holds_no_settings(config: str | None) -> bool:
    """Whether --config names a file that is empty, or all comments."""
    return bool(config and not _read_file(Path(config).expanduser()))


def _read_file(path: Path) -> Values:
    try:
        if path.is_fifo():  # Under torchrun, the second rank to read it would find it empty.
            raise FatalError("it must be a file and not a pipe, since every rank reads it")
        text = read_text(path)
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        values = json.loads(text, object_pairs_hook=_unique) if is_json else tomllib.loads(text)
    except OSError as error:
        raise FatalError(f"cannot read it: {error.strerror}") from None
    except UnicodeError:
        raise FatalError("cannot read it; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise FatalError(
            f"not valid {'JSON' if is_json else 'TOML'}: {first_line(error)}"
        ) from None
    if not isinstance(values, dict):
        raise FatalError("it must hold one JSON object")
    return values


def _unique(pairs: Iterable[tuple[str, object]], prefix: str = "") -> Values:
    values: Values = {}
    for key, value in pairs:
        if key in values:
            raise FatalError(f"{prefix}{key} is given twice")
        values[key] = value
    return values


def _read_table(name: str, table: object, folder: Path) -> Values | None:
    """Return a [models.NAME] table's layer, or None if the model is not enabled."""
    prefix = f"models.{name}."
    if not isinstance(table, dict):
        raise FatalError(f'models.{name} must be a table, with a key such as model = "..."')
    if not name.strip():
        raise FatalError("a table under models has no name")
    own = _known_keys(table, TABLE_KEYS, prefix)
    try:
        is_enabled = msgspec.convert(own.pop("enabled", True), bool, strict=False)
    except msgspec.ValidationError:
        raise FatalError(f"bad {prefix}enabled: it must be true or false") from None
    own = read_layer(own, prefix, folder)
    if not is_enabled:
        return None
    if not make_settings(own).names_a_model:
        raise FatalError(f"models.{name} needs model or upstreams")
    for key in own:
        if own.get("upstreams") and key in {*FOR_LOADING, "load", "idle_timeout"}:
            raise FatalError(
                f"{prefix}{key} has no effect beside upstreams; set it on those servers"
            )
        if key.startswith("upstream_") and not own.get("upstreams"):
            raise FatalError(f"{prefix}{key} has no effect without upstreams")
    return own | {"alias": name}


def _known_keys(given: Values, known: tuple[str, ...], prefix: str) -> Values:
    """Refuse unknown keys. Dashes become underscores, and JSON's null counts as left out."""
    values = _unique(((key.replace("-", "_"), value) for key, value in given.items()), prefix)
    for key, value in values.items():
        if key == "model" and isinstance(value, dict) and not prefix:
            raise FatalError("model cannot be a table; did you mean models?")
        if key not in known:
            raise FatalError(_explain_unknown(key, value, known, prefix))
    return {key: value for key, value in values.items() if value is not None}


def _explain_unknown(key: str, value: object, known: tuple[str, ...], prefix: str) -> str:
    shown = prefix + (key if key.isidentifier() else json.dumps(key))
    if prefix and key in SERVER_WIDE:
        hint = "; for the upstream's, use upstream_api_key" if key == "api_key" else ""
        return f"{shown} is for the whole server; put it at the top, before any table{hint}"
    if prefix and key == "alias":
        return f"unknown key {shown}; the table's name is the model's, and aliases gives it more"
    if nearest := difflib.get_close_matches(key.lower(), {*known, *TOP_KEYS} - {key}, n=1):
        return f"unknown key {shown}; did you mean {nearest[0]}?"
    if prefix and isinstance(value, dict):
        return f'unknown key {shown}; quote a name that has a dot, as in [models."qwen2.5"]'
    return f"unknown key {shown}; see --help"


def read_layer(given: Mapping[str, object], prefix: str, folder: Path | None) -> Values:
    """Check one layer's values. Relative paths are resolved in `folder`, if there is one."""
    values: Values = {
        key: _split(value) if key in LISTS and isinstance(value, str) else value
        for key, value in given.items()
    }
    values |= {key: split_adapters(v) for key in LORA_FLAGS if isinstance(v := given.get(key), str)}
    if isinstance(shares := given.get("tensor_split"), list):
        values["tensor_split"] = ",".join(map(str, shares))
    make_settings(values, prefix)
    if _is_path(values.get("chat_template", ""), folder or Path()):
        values["chat_template_file"] = values.pop("chat_template")
    _refuse_unknown_homes(values, prefix)
    return values | _paths_in(folder, values) if folder else values


def _refuse_unknown_homes(values: Values, prefix: str) -> None:
    keys = ["config", "ckpt_dir", "tokenizer_path", "chat_template_file", "database", "models_dir"]
    for key in keys if values.get("upstreams") else [*keys, "model", "mmproj"]:
        try:
            Path(values.get(key, "").removeprefix("sqlite:///")).expanduser()
        except (RuntimeError, ValueError):
            raise FatalError(f"bad {prefix}{key}: the name after its ~ is no user's") from None


def _split(text: str) -> list[str]:
    """Split a list that is written as a,b or [a, b]."""
    items = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    return [item.strip().strip("\"'") for item in items.split(",")]


def _is_path(template: str, folder: Path) -> bool:
    """Whether --chat_template names a file.

    Jinja text has braces, and a built-in template's name has no dot or slash.
    """
    is_text = not template or "{" in template or "\n" in template
    return not is_text and bool(re.search(r"[./]", template) or _exists(folder / template))


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # The name is too long for a path, or we may not read its folder.
        return False


def _paths_in(folder: Path, values: Values) -> Values:
    """Return the values that are paths, resolved in `folder`."""
    keys = ["tokenizer_path", "chat_template_file", "api_key_file", "models_dir", "mmproj"]
    if not values.get("upstreams"):  # A model is a path only if it starts with . or exists.
        models = "model", "ckpt_dir", "draft_model", "model_draft"
        names = {key: values[key] for key in models if key in values}
        keys += [key for key, name in names.items() if name[0] == "." or _exists(folder / name)]
    paths = {key: values[key] for key in keys if key in values}
    paths = {key: path if path[0] == "~" else str(folder / path) for key, path in paths.items()}
    if url := _RELATIVE_SQLITE.fullmatch(values.get("database", "")):
        paths["database"] = f"{url[1]}{folder}/{url[2]}"

    def resolve(name: str) -> str:  # as for a model
        return str(folder / name) if name[0] == "." or _exists(folder / name) else name

    if "lora" in values:
        paths["lora"] = [*map(resolve, values["lora"])]
    if "lora_scaled" in values:
        scaled = map(split_scale, values["lora_scaled"])
        paths["lora_scaled"] = [f"{resolve(name)}:{scale}" for name, scale in scaled]
    return paths


def overlay(under: Values, over: Values) -> Values:
    """Merge two layers. A key hides its synonym too, and chat_template_kwargs merge by name."""
    hidden = {key for pair in SYNONYMS if over.keys() & pair for key in pair}
    if "enable_thinking" in over.get("chat_template_kwargs", {}):
        hidden.add("reasoning")
    if over.keys() & ROPE_FLAGS:
        hidden.add("rope_is_optional")
    if "mmproj" in over:
        hidden |= {"mmproj_is_optional", "no_mmproj"}
    values = {key: value for key, value in under.items() if key not in hidden} | over
    if variables := under.get("chat_template_kwargs"):
        values["chat_template_kwargs"] = variables | over.get("chat_template_kwargs", {})
    return values


def _refuse_clashes(models: Iterable[Settings]) -> None:
    owners: dict[str, Settings] = {}
    for model in models:
        for name in filter(None, (model.alias, *model.aliases)):
            if (owner := owners.setdefault(name.lower(), model)) is not model:
                one, other = (each.alias or "the top level's" for each in (owner, model))
                raise FatalError(f"two models have the name or alias {name}: {one} and {other}")


def with_server_wide(model: Settings, server: Settings) -> Settings:
    """Return a model's own settings, with the rest as `server` has them."""
    shared = {name: getattr(server, name) for name in (*SERVER_WIDE, "arguments")}
    return msgspec.structs.replace(model, **shared)
