"""One API server serves most tests; those that need other settings or end it start their own."""

import pytest

from tests.support.scripted_server import END, Server, smollm_tokenizer


@pytest.fixture(scope="session")
def encode():
    tokenizer = smollm_tokenizer()
    return lambda text: tokenizer.encode(text).ids


@pytest.fixture(scope="session")
def shared_server():
    server = Server()
    try:
        yield server.start()
    finally:
        server.stop()


@pytest.fixture
def server(shared_server, encode):
    return shared_server.reset([*encode("The quick brown fox"), END])


@pytest.fixture
def new_server():
    servers = []

    def make(**settings):
        servers.append(Server(**settings))
        servers[-1].script = [END]
        return servers[-1]

    yield make
    for server in servers:
        server.stop()
