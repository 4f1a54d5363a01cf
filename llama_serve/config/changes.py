"""What a reload may change of the settings, and how to tell an admin what it has changed."""

from collections.abc import Collection

from msgspec.structs import replace

from llama_serve.config.file import FOR_LOADING, SERVER_WIDE, with_server_wide
from llama_serve.config.settings import FLAGS, KEYS, Settings
from llama_serve.errors import FatalError

# The server-wide settings that are read for each request or load. The others need a restart.
RELOADABLE = frozenset(
    """
    api_key_file cors_origins allowed_hosts request_timeout quiet ui slots share_cache models_dir
    models_max offline hf_token image_hosts
    """.split()  # noqa: SIM905
).union(KEYS)
FIXED = SERVER_WIDE - RELOADABLE
# A change to one of these unloads the model and loads it again. The others apply to it at once.
FOR_RELOADING = (FOR_LOADING - {"reasoning_budget"}).union(
    ("model", "role", "pooling", "max_seq_len", "upstreams", "upstream_api_key")
)


def list_differences(old: Settings, new: Settings, among: Collection[str]) -> list[str]:
    return [name for name in FLAGS if name in among and getattr(old, name) != getattr(new, name)]


def list_own_differences(old: Settings, new: Settings) -> list[str]:
    """Return the names of a model's own settings that differ."""
    return list_differences(old, new, {*FLAGS} - SERVER_WIDE)


def with_fixed_settings(new: Settings, old: Settings) -> Settings:
    """Return `new` without the changes that need a restart. Refuse to open the server."""
    new = replace(new, arguments=old.arguments, **{name: getattr(old, name) for name in FIXED})
    if old.needs_key and not new.needs_key:
        raise FatalError("it would turn authentication off, which takes a restart")
    if _has_any_key(old) and not _has_any_key(new):
        raise FatalError("it would leave management open, which takes a restart")
    return replace(new, tables=tuple(with_server_wide(table, new) for table in new.tables))


def _has_any_key(settings: Settings) -> bool:
    return settings.needs_key or any(getattr(settings, name) for name in KEYS)
