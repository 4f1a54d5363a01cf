"""One scripted API server with three kinds of model serves most of the page's tests."""

import json

import msgspec
import pytest

from llama_serve.ipc.messages import Loaded, Slice
from tests.http.ui.names import HOST, MARKUP
from tests.support.scripted_server import END, LIMITS, Server, configured
from tests.support.waiting import wait_until

MIB = 2**20
SLICES = [
    Slice(0, 0, "cuda:0", (0, 30), (3, 6), 140 * MIB, 1536 * MIB),
    Slice(1, 0, "cuda:1", (0, 30), (4, 4), 130 * MIB, 512 * MIB),
]


@pytest.fixture(scope="session")
def team(tmp_path_factory, shared_server):
    toml = f"""
        allowed_hosts = ["{HOST}"]
        quiet = true
        [models.{json.dumps(MARKUP)}]
        model = "smol"
        [models.code]
        model = "smol"
        role = "infill"
        [models.far]
        upstreams = ["{shared_server.url}"]
    """
    server = Server(**configured(tmp_path_factory.mktemp("team"), toml))
    try:
        assert server.load(name=MARKUP) == server.load(name="code") == Loaded()
        server.pipe.send(msgspec.structs.replace(LIMITS, slices=SLICES))
        server.pipe.send(LIMITS)  # with no slices, as from a transformers worker
        wait_until(lambda: server.http.get("/health").status_code == 200)
        yield server
    finally:
        server.stop()


@pytest.fixture
def server(team, shared_server, encode):
    script = [*encode("The quick brown fox"), END]
    shared_server.reset(script)  # the upstream of the model "far"
    return team.reset(script)
