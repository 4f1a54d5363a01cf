"""Connections to a SQLite file that someone may replace, overwrite or delete while a server runs.

An open connection would go on using a file that has been moved away, and SQLite applies whatever
write-ahead log (WAL) it finds beside a database, even the log of another file. So no connection
outlasts its transaction, and every write ends by emptying the WAL. Between transactions the
database is one file that nobody holds, and the next transaction uses whichever file is at the path.
"""

import logging
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from llama_serve.accounts.migrations import REVISIONS, VERSION_TABLE

CHECKPOINT_WAIT_MS = 20  # for readers of the WAL. After a longer read, a later write empties it.
SPARE_BYTES = 2**18  # of the disk, which dialogs leave for charges

log = logging.getLogger(__name__)


class OutdatedError(sqlite3.DatabaseError):
    """The file's tables are an older release's, as after a backup has been restored."""


class _Landmarks(NamedTuple):
    """Facts that no server or command undoes. If one is lost, the file has been overwritten."""

    newest_key: str | None = None
    newest_charge: str | None = None
    num_revoked: int = 0


_READ_LANDMARKS = f"""
    SELECT
        (SELECT version_num FROM {VERSION_TABLE}),
        (:newest_key IS NULL OR EXISTS (SELECT 1 FROM api_keys WHERE digest = :newest_key))
            AND (:newest_charge IS NULL OR EXISTS (SELECT 1 FROM charges WHERE id = :newest_charge))
            AND count(revoked_at) >= :num_revoked,
        (SELECT digest FROM api_keys ORDER BY id DESC LIMIT 1),
        (SELECT id FROM charges ORDER BY rowid DESC LIMIT 1),
        count(revoked_at)
    FROM api_keys
"""


class SqliteFile:
    """Opens the connections of `engine`. Failures are sqlite3's or SQLAlchemy's errors."""

    def __init__(self, path: Path, engine: sa.Engine, timeout_s: float) -> None:
        self.has_tables = False  # Set it after the migrations.
        self._path, self._engine, self._timeout_s = path, engine, timeout_s
        # This keeps the inode's number from being reused. Unlike other descriptors, one with
        # O_PATH can be closed without dropping the locks that SQLite holds on the file.
        self._inode_fd = os.open(path, os.O_PATH)
        self._wal_state: tuple[int, int, int] | None = None  # as our last connection left it
        self._landmarks = _Landmarks()
        self._num_connections = 0
        self._changed = threading.Condition()
        sa.event.listen(engine, "do_connect", self._open)

    @contextmanager
    def connect(self, writes: bool, migrates: bool = False) -> Iterator[sa.Connection]:
        """Connect for one transaction. It fails if the file is replaced before it ends."""
        with self._counted(), self._engine.connect() as connection:
            try:
                driver: Any = connection.connection.driver_connection
                if not migrates:
                    self._check_content(driver)
                yield connection
                if writes:
                    self._check_content(driver)
                    driver.execute(f"PRAGMA busy_timeout = {CHECKPOINT_WAIT_MS}")
                    with suppress(sqlite3.Error):  # On a full disk, the write is safe in the WAL.
                        driver.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            finally:
                connection.invalidate()  # closes it, where the pool would keep it open
            self._check_inode()

    def has_room(self, num_bytes: int) -> bool:
        """Whether the disk can take this much data twice: in the WAL, and then in the file.

        Data that fits only once would be committed, and its WAL could then never be emptied.
        """
        try:
            num_free_bytes = shutil.disk_usage(self._path).free
        except OSError:  # The write will name the cause.
            return True
        return num_free_bytes > 2.1 * num_bytes + SPARE_BYTES  # Pages and frames have headers.

    def close(self) -> None:
        os.close(self._inode_fd)

    @contextmanager
    def _counted(self) -> Iterator[None]:
        with self._changed:
            # The old file and the new one would share a WAL, so they are never open together.
            self._changed.wait_for(lambda: not (self._num_connections and self._is_replaced()))
            if self._is_replaced():
                self._adopt_replacement()
            self._num_connections += 1
        try:
            yield
        finally:
            with self._changed:
                self._num_connections -= 1
                self._wal_state = self._read_wal_state()
                self._changed.notify_all()

    def _is_replaced(self) -> bool:
        try:
            return not os.path.samestat(self._path.stat(), os.fstat(self._inode_fd))
        except FileNotFoundError:
            raise sqlite3.OperationalError("the file has been moved or deleted") from None
        except OSError as error:
            raise sqlite3.OperationalError(error.strerror) from None

    def _check_inode(self) -> None:
        with self._changed:
            if self._is_replaced():
                raise sqlite3.OperationalError("the file was replaced during a transaction")

    def _adopt_replacement(self) -> None:
        # Another program's connection has kept the old file's WAL. One that came with the new file
        # differs from it, and stays.
        if self._wal_state and self._wal_state == self._read_wal_state():
            for suffix in ("-wal", "-shm"):
                self._beside(suffix).unlink(missing_ok=True)
        old_fd, self._inode_fd = self._inode_fd, os.open(self._path, os.O_PATH)
        os.close(old_fd)
        self._landmarks = _Landmarks()
        self._warn("has been replaced with another file")

    def _check_content(self, driver: sqlite3.Connection) -> None:
        """Notice that the file has been overwritten in place, as by `cp`."""
        if not self.has_tables:
            return
        known = self._landmarks
        ((revision, has_known, *found),) = driver.execute(_READ_LANDMARKS, known._asdict())
        if revision != REVISIONS[-1]:
            kind = OutdatedError if revision in REVISIONS else sqlite3.DatabaseError
            raise kind(f"it is now of version {revision}, not {REVISIONS[-1]}")
        with self._changed:
            if self._landmarks is known:  # Otherwise another thread has looked meanwhile.
                self._landmarks = _Landmarks(*found)
                if not has_known:
                    self._warn("has been overwritten, or its newest rows have been deleted")

    def _warn(self, what: str) -> None:
        log.warning(
            "WARNING: the database %s %s; going on with its present content, so any key, "
            "revocation or charge that it lacks no longer counts",
            self._path,
            what,
        )

    def _open(
        self, _dialect: object, _record: object, names: list[str], options: dict[str, Any]
    ) -> sqlite3.Connection:
        """Open the file for SQLAlchemy. A missing or emptied file never becomes a new database."""
        if self.has_tables and not os.fstat(self._inode_fd).st_size:
            raise sqlite3.DatabaseError("the file is empty")
        uri = names[0] if options.get("uri") else f"{self._path.absolute().as_uri()}?mode=rw"
        options = options | {"uri": True}
        driver: sqlite3.Connection = sqlite3.connect(uri, **options)
        try:
            self._check_inode()  # before the first statement opens the WAL
            self._turn_to_wal(driver)
            driver.execute("PRAGMA synchronous = FULL")
        except BaseException:
            driver.close()
            raise
        return driver

    def _turn_to_wal(self, driver: sqlite3.Connection) -> None:
        """With a WAL, a long read, such as `llama-serve dialogs`, holds up no charge."""
        # If two processes turn to WAL together, one is refused at once, whatever its timeout.
        deadline = time.monotonic() + self._timeout_s
        while True:
            try:
                driver.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _read_wal_state(self) -> tuple[int, int, int] | None:
        with suppress(OSError):
            status = self._beside("-wal").stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None

    def _beside(self, suffix: str) -> Path:
        return Path(f"{self._path.resolve()}{suffix}")
