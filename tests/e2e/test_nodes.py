"""Two torchrun nodes that share nothing of the network but a cable: a namespace each, and veth."""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.servers import ENDLESS, LLAMA_SERVE, Server, serving, torchrun

CLONE_NEWNET = 0x40000000
ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for examples
CABLE = "cable"
REQUESTS = [
    {"prompt": [5 + (i * step) % 600 for i in range(23 * step)], "seed": step} | sampling
    for step in range(1, 9)
    for sampling in ({"temperature": 0}, {"temperature": 0.9})
]

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not (shutil.which("ip") or os.environ.get("CI")),
    reason="namespaces need root and iproute2",
)


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture
def hosts():
    names = [f"llama-serve-{os.getpid()}-{node}" for node in (0, 1)]
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add {CABLE} netns {names[0]} type veth peer name {CABLE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev {CABLE}")
            ip(f"-n {name} link set {CABLE} up")
            ip(f"-n {name} link set lo up")
        yield names


@contextmanager
def inside(host):
    """Moves this thread, and so the threads and processes that it starts."""

    def enter(namespace):
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0

    with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", host).open() as away:
        enter(away)
        try:
            yield
        finally:
            enter(home)


@contextmanager
def two_nodes(hosts, ranks_per_node, *flags):
    def start(node):
        options = ["--nnodes=2", f"--node_rank={node}", f"--master_addr={ADDRESSES[0]}"]
        command = torchrun(ranks_per_node, *options, f"--local_addr={ADDRESSES[node]}")
        with inside(hosts[node]):
            env = os.environ | {"GLOO_SOCKET_IFNAME": CABLE}
            return Server(command, "--pipeline", 2, "--dtype", "float32", *flags, env=env)

    with start(0) as first, start(1) as second, inside(hosts[0]):
        first.wait_ready()
        second.family = second.process.children(recursive=True)
        yield first, second


def answer_all(server):
    def ask(request):
        return server.complete(**request, n_predict=12, ignore_eos=True)["tokens"]

    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return list(pool.map(ask, REQUESTS))


@pytest.fixture(scope="module")
def one_ranks_tokens(tiny):
    with serving(LLAMA_SERVE, "--model", tiny, "--ranks", 1, "--dtype", "float32") as server:
        return answer_all(server)


@pytest.mark.parametrize("ranks_per_node", [1, 2])
def test_two_stages_give_one_ranks_tokens(hosts, tiny, one_ranks_tokens, ranks_per_node):
    with two_nodes(hosts, ranks_per_node, "--model", tiny) as (first, second):
        assert f"{2 * ranks_per_node} ranks in 2 stages" in first.log
        assert answer_all(first) == one_ranks_tokens
        first.process.terminate()
        assert second.wait_gone(30) == 0
        assert first.errors() == second.errors() == []


def test_a_cut_cable_fails_the_stream_and_ends_both_nodes(hosts, tiny):
    with two_nodes(hosts, 1, "--model", tiny, "--collective_timeout", 3) as (first, second):
        with first.stream(**ENDLESS) as events:
            next(events)
            ip(f"-n {hosts[1]} link set {CABLE} down")
            *_, last = events
        assert last["error"]["code"] == 503
        for node in (first, second):
            assert node.wait_gone(60) == 1
            assert "not answering" in node.errors()[0]
