"""Whatever takes `database`, `empty` or `team` runs on both SQLite and PostgreSQL."""

import pytest

from tests.http.accounts.postgresql import running_postgresql
from tests.http.accounts.team import Person, TeamServer


@pytest.fixture(scope="package")
def postgresql():
    with running_postgresql() as server:
        yield server


@pytest.fixture(scope="package", params=["sqlite", "postgresql"])
def new_database(request, tmp_path_factory):
    if request.param == "postgresql":
        return request.getfixturevalue("postgresql").new_database
    return lambda: f"sqlite:///{tmp_path_factory.mktemp('accounts')}/team.db"


@pytest.fixture
def empty(new_database):
    return new_database()


@pytest.fixture(scope="package")
def database(new_database):
    return new_database()


@pytest.fixture(scope="package")
def team(database):
    """One server for most tests, which keep apart by having keys of their own."""
    server = TeamServer(database=database, api_key=("admin",), log_dialogs=True, role="infill")
    try:
        yield server.start()
    finally:
        server.stop()


@pytest.fixture
def ann(database):
    return Person(database)


@pytest.fixture
def new_server():
    servers = []

    def make(**settings):
        servers.append(TeamServer(**settings))
        return servers[-1]

    yield make
    for server in servers:
        if not server.process.stdout.closed:
            server.end()
