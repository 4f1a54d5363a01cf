"""Opens a SQLite or PostgreSQL database and migrates it. No error message shows a password."""

import contextlib
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from llama_serve.accounts import migrations
from llama_serve.accounts.sqlite_file import OutdatedError, SqliteFile
from llama_serve.errors import FatalError, first_line

TIMEOUT_S = 5  # for a lock or a connection, unless the URL sets its own
_FORMS = "give a file, sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME"
_DRIVERS = {
    "sqlite": "sqlite",
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
}


class DatabaseError(FatalError):
    """Ends a command or a start-up. A running server answers 503 instead, and tries again."""


class Database:
    def __init__(self, location: str, must_exist: bool = False) -> None:
        url = _parse(location)
        self._file: SqliteFile | None = None
        if url.drivername == "sqlite":
            path = _find_or_make_file(url, must_exist)
            self.name = url.database
            self._engine = _make_engine(url.set(database=str(path)), {"timeout": TIMEOUT_S})
            self._file = SqliteFile(path, self._engine, TIMEOUT_S)
        else:
            self.name = _without_password(url)
            self._engine = _open_postgresql(url)
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def _prepare(self) -> None:
        with self.reading() as connection:
            is_current = migrations.is_current(connection)
        if not is_current:
            self._migrate()
        if self._file:
            self._file.has_tables = True
            with self.reading():  # The file's content now is what a later overwrite is told from.
                pass

    def reading(self) -> contextlib.AbstractContextManager[sa.Connection]:
        return self._connect(writes=False)

    @contextlib.contextmanager
    def writing(self, migrates: bool = False) -> Iterator[sa.Connection]:
        """Run one transaction, which is on disk when the block ends."""
        with self._connect(writes=True, migrates=migrates) as connection, connection.begin():
            if self._file:  # In SQLite, a transaction that began as a reader cannot wait to write.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def require_room(self, num_bytes: int) -> None:
        """Raise if this much data would fill a SQLite file's disk. PostgreSQL's is out of sight."""
        if self._file and not self._file.has_room(num_bytes):
            raise DatabaseError(f"the disk of the database {self.name} is too full")

    def close(self) -> None:
        self._engine.dispose()
        if self._file:
            self._file.close()

    def _migrate(self) -> None:
        migrations.upgrade(lambda: self.writing(migrates=True))

    @contextlib.contextmanager
    def _connect(self, writes: bool, migrates: bool = False) -> Iterator[sa.Connection]:
        try:
            with contextlib.ExitStack() as stack:
                try:
                    connection = stack.enter_context(self._open(writes, migrates))
                except OutdatedError:
                    self._migrate()
                    connection = stack.enter_context(self._open(writes, migrates))
                yield connection
        except (sa.exc.SQLAlchemyError, sqlite3.Error) as error:
            cause = first_line(getattr(error, "orig", None) or error)
            raise DatabaseError(f"cannot use the database {self.name}: {cause}") from None

    def _open(
        self, writes: bool, migrates: bool
    ) -> contextlib.AbstractContextManager[sa.Connection]:
        return self._file.connect(writes, migrates) if self._file else self._engine.connect()


def _parse(location: str) -> sa.URL:
    if not re.match(r"[\w+]+:", location):
        # A mistyped URL, or libpq's keywords, must not become a file whose name holds the password.
        if re.search(r":.*@|\b(dbname|password) *=", location):
            raise FatalError(f"bad --database: {_FORMS}")
        return sa.URL.create("sqlite", database=location)
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        raise FatalError(f"bad --database: {_FORMS}") from None
    if url.get_backend_name() not in _DRIVERS:
        raise FatalError(f"bad --database: {url.get_backend_name()} is not supported; {_FORMS}")
    url = url.set(drivername=_DRIVERS[url.get_backend_name()])
    if url.password and "@" in f"{url.host}{url.database}":  # the rest of the password
        raise FatalError("bad --database: write an @ in the password as %40")
    if url.drivername == "sqlite" and url.host:
        raise FatalError("bad --database: a file's name follows three slashes: sqlite:///FILE")
    return url


def _without_password(url: sa.URL) -> str:
    """Return the URL for messages. The query is dropped, since it may hold a password too."""
    return url.set(drivername="postgresql", query={}).render_as_string(hide_password=True)


def _find_or_make_file(url: sa.URL, must_exist: bool) -> Path:
    if not url.database or url.database == ":memory:":
        raise FatalError(f"bad --database: keys must outlast the process, so {_FORMS}")
    try:
        path = Path(url.database).expanduser()
        if not path.exists():
            if must_exist:
                raise FatalError(f"there is no database {path}; name yours with --database")
            path.touch(mode=0o600)  # With --log_dialogs, it holds people's prompts.
    except (OSError, RuntimeError) as error:
        raise FatalError(f"cannot make the database {url.database}: {error}") from None
    return path


def _open_postgresql(url: sa.URL) -> sa.Engine:
    defaults = {"connect_timeout": TIMEOUT_S, "tcp_user_timeout": 1000 * TIMEOUT_S}
    # The ping finds a connection that a restart of PostgreSQL has closed.
    engine = _make_engine(url, defaults | {"client_encoding": "utf8"}, pool_pre_ping=True)
    sa.event.listen(engine, "connect", _prepare_postgresql)
    return engine


def _prepare_postgresql(connection: Any, _record: object) -> None:
    connection.execute(
        f"SELECT set_config('lock_timeout', '{TIMEOUT_S}s', false) "
        "WHERE current_setting('lock_timeout') = '0'"
    )
    connection.commit()


def _make_engine(url: sa.URL, defaults: dict[str, Any], **options: object) -> sa.Engine:
    return sa.create_engine(
        url,
        connect_args={name: value for name, value in defaults.items() if name not in url.query},
        pool_size=8,
        max_overflow=0,
        pool_timeout=TIMEOUT_S,
        hide_parameters=True,
        **options,
    )
