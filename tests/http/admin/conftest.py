"""One server, with every kind of key and of model that an admin can see, serves most tests."""

import pytest

from llama_serve import logs
from tests.http.admin.office import Office


@pytest.fixture(scope="package")
def shared_office(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(logs.FORMAT_VARIABLE, "json")
        office = Office(tmp_path_factory.mktemp("office"))
    try:
        yield office.start()
    finally:
        office.stop()


@pytest.fixture
def office(shared_office):
    yield shared_office
    shared_office.await_idle()
