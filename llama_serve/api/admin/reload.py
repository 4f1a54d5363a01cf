"""Reads the command line and its files again, and applies what has changed while serving."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import flask
import msgspec

from llama_serve.api.core.catalog import Catalog, Model
from llama_serve.api.core.model_loader import ModelLoader, describe_unloaded
from llama_serve.api.core.residency import Residency
from llama_serve.api.gateway import RemoteModel, remote_model
from llama_serve.api.http.auth import for_admins
from llama_serve.api.http.body import json_response
from llama_serve.api.http.errors import ApiError, EngineGoneError
from llama_serve.command_line import parse_flags
from llama_serve.config import changes, snapshot
from llama_serve.config.file import holds_no_settings
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError

log = logging.getLogger(__name__)

routes = flask.Blueprint("reload", __name__)


@routes.post("/admin/reload")
@for_admins
def reload() -> flask.Response:
    return json_response({"changes": flask.current_app.extensions["reloader"].reload()})


@dataclass(frozen=True)
class _Table:
    """One model of the settings, under the name that it is served by."""

    name: str
    settings: Settings
    stamp: int  # of its template and tokenizer files, if the settings name any
    remote: RemoteModel | None = None
    must_reload: bool = False


class Reloader:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        residency: Residency,
        loader: ModelLoader,
        publish: Callable[[Settings], None],
    ) -> None:
        """The catalog must hold the models of `settings`, and no others yet."""
        self._settings, self._catalog, self._residency = settings, catalog, residency
        self._loader, self._publish = loader, publish
        self._tables = {model.settings.alias: _table_of(model) for model in catalog.models}
        self._lock = threading.Lock()

    def reload(self) -> list[str]:
        """Return a line for each change. Raise ApiError, with nothing changed, for a bad file."""
        if self._lock.locked():
            log.info("reload: waiting for the one before, which may be downloading a model")
        with self._lock:
            if self._residency.is_closing:
                raise EngineGoneError
            made: list[_Table] = []
            try:
                asked = self._read()
                settings = changes.with_fixed_settings(asked, self._settings)
                for model in settings.models:
                    made.append(self._prepare(model))
                self._refuse_clashes(made)
                settings = _with_tables(settings, made)
                snapshot.save(settings)
            except (FatalError, OSError) as error:
                for table in made:
                    if table.remote and table.must_reload:
                        table.remote.retire()
                log.error("error: the reload changes nothing: %s", error)
                raise ApiError(400, f"The reload changes nothing: {error}") from None
            lines = self._describe(asked, settings, made)
            for line in lines or ["nothing has changed"]:
                log.info("reload: %s", line)
            self._apply(settings, made)
            return lines

    def _read(self) -> Settings:
        if (arguments := self._settings.arguments) is None:
            raise FatalError("this server was not started from a command line")
        settings = parse_flags([*map(os.fsdecode, arguments)], is_quiet=True)
        if holds_no_settings(settings.config):  # An editor may be halfway through saving it.
            raise FatalError(f"{settings.config} holds no settings")
        return settings

    def _prepare(self, model: Settings) -> _Table:
        """Check a model as the start would, which downloads it unless it loads on demand."""
        old, stamp = self._tables.get(model.alias), snapshot.stamp_files(model)
        differences = (
            changes.list_differences(old.settings, model, changes.FOR_RELOADING) if old else []
        )
        if old and not differences and stamp == old.stamp:
            model = msgspec.structs.replace(model, is_from_reload=old.settings.is_from_reload)
            if model.load == "at_start" != old.settings.load and not old.remote:
                self._loader.find(model)
            return replace(old, settings=model, must_reload=False)
        model, remote = msgspec.structs.replace(model, is_from_reload=True), None
        for flag in snapshot.FILE_SETTINGS:
            if (path := getattr(model, flag)) and not Path(path).expanduser().exists():
                raise FatalError(f"{flag}: {path} is missing")
        if model.upstreams:
            name = (remote := remote_model(model)).name
        elif model.load == "at_start":
            name = self._loader.find(model).load.name
        else:
            name = describe_unloaded(model).name
        return _Table(name, model, stamp, remote, must_reload=True)

    def _refuse_clashes(self, tables: list[_Table]) -> None:
        taken = {model.name.lower() for model in self._catalog.models}  # as by a gateway's members
        taken -= {table.name.lower() for table in self._tables.values()}
        for table in tables:
            if table.name.lower() in taken:
                raise FatalError(f"two models have the name {table.name}")
            taken.add(table.name.lower())

    def _describe(self, asked: Settings, settings: Settings, tables: list[_Table]) -> list[str]:
        """Name what changes. No value is shown, since some are secrets."""
        old = self._settings
        lines = [
            f"{n} has changed" for n in changes.list_differences(old, settings, changes.RELOADABLE)
        ]
        fixed = changes.list_differences(old, asked, changes.FIXED)
        lines += [f"{name} has changed, which takes effect only at a restart" for name in fixed]
        before = {table.name: table for table in self._tables.values()}
        for table in tables:
            if not (earlier := before.pop(table.name, None)):
                lines.append(f"model {table.name} is added")
            elif names := changes.list_own_differences(earlier.settings, table.settings):
                lines.append(f"model {table.name} has changed in {', '.join(names)}")
            elif table.must_reload:
                lines.append(f"model {table.name} has changed in its template or tokenizer")
        return lines + [f"model {name} is removed" for name in before]

    def _apply(self, settings: Settings, tables: list[_Table]) -> None:
        self._settings = self._residency.settings = settings
        self._publish(settings)
        after = {table.name.lower(): table for table in tables}
        for old in self._tables.values():
            new = after.get(old.name.lower())
            if not old.remote:
                if not new or new.remote:
                    self._residency.remove_model(old.name)
            elif not new or new.must_reload:
                old.remote.retire()
                if not new:
                    self._catalog.remove(old.name, may_return=False)
        for table in tables:
            if table.remote:
                self._catalog.put(replace(table.remote, settings=table.settings))
            else:
                self._residency.set_model(table.name, table.settings, table.must_reload)
        self._catalog.arrange([table.name for table in tables])
        self._tables = {table.settings.alias: table for table in tables}


def _table_of(model: Model) -> _Table:
    remote = model if isinstance(model, RemoteModel) else None
    return _Table(model.name, model.settings, snapshot.stamp_files(model.settings), remote)


def _with_tables(settings: Settings, tables: list[_Table]) -> Settings:
    """Return the server's settings with its models' as `_prepare` has marked them."""
    if settings.tables or not tables:
        return msgspec.structs.replace(settings, tables=tuple(table.settings for table in tables))
    return tables[0].settings
