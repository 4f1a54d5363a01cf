"""A PostgreSQL of the tests' own, on loopback, with its data in a temporary folder."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from tests.support.ports import free_port
from tests.support.waiting import wait_until

PASSWORD = "open-sesame"
# PostgreSQL refuses to run as root.
AS_USER = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}


def find_programs():
    """Debian keeps them off the PATH."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    return Path(found).resolve().parent


class PostgreSQL:
    def __init__(self, folder):
        self._programs, self._folder, self._port = find_programs(), folder, free_port()
        self._names = (f"team{number}" for number in itertools.count())
        (folder / "password").write_text(PASSWORD)
        if AS_USER:
            for path in (folder, folder / "password"):
                shutil.chown(path, AS_USER["user"])
        flags = "-D data -U tester -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        assert self._run("initdb", flags).wait() == 0, self._log()

    def _run(self, program, flags):
        with (self._folder / "log").open("a") as log:
            command = [self._programs / program, *flags.split()]
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log, **AS_USER)

    def _log(self):
        return (self._folder / "log").read_text()

    def start(self):
        # A zone other than UTC shows whether times survive.
        flags = f"-D data -h 127.0.0.1 -p {self._port} -k {self._folder} -F -c timezone=Asia/Tokyo"
        self._process = self._run("postgres", flags)
        wait_until(self._is_ready)

    def _is_ready(self):
        assert self._process.poll() is None, self._log()
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres")):
            return True
        return False

    def stop(self):
        self._process.send_signal(signal.SIGINT)  # without waiting for clients
        self._process.wait()

    def _url(self, name):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self._port}/{name}"

    def new_database(self):
        name = next(self._names)
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)


@contextlib.contextmanager
def running_postgresql():
    # Not under pytest's folder, which is closed to other users.
    with tempfile.TemporaryDirectory(prefix="postgresql-") as folder:
        server = PostgreSQL(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop()
