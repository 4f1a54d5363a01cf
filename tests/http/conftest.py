"""One API server serves most tests; those that need other settings or end it start their own."""

import queue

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
    # The pipe keeps order: once this request is answered, the last test's messages have arrived.
    shared_server.script = [*encode("The quick brown fox"), END]
    shared_server.post("/completion").raise_for_status()
    shared_server.jobs, shared_server.cancels = queue.Queue(), queue.Queue()
    return shared_server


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
