import gc
import os

import pytest
import torch

from llama_serve.weights.locate import locate
from tests.support import forks, models

torch.set_num_threads(1)  # The models are tiny, and servers under test need the cores.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which any test may cause.

# The groups that take longest. They start first, so that short ones fill the end of the run.
LONGEST = [
    "smollm-server",
    "cuda/test_compile",
    "cuda/test_product",
    "e2e/test_deaths",
    "cpu/test_cpu",
    "models/test_contract",
    "e2e/test_hf_worker",
]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """A server takes most of a GPU's memory, so two cannot share one."""
    return 0 if torch.cuda.is_available() else 2


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Imports make millions of objects that stay, and the collector need never walk them."""
    gc.disable()
    try:
        if os.getenv("PYTEST_XDIST_WORKER") == "gw1" and session.config.args == ["tests"]:
            # In step, both workers would compile the same bytecode. This one starts at the far end.
            import sentence_transformers  # noqa: F401
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings would report each frozen object as a leak.


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    if not hasattr(config, "workerinput"):
        return (yield)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    yield
    places = {group: place for place, group in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(group_of(item), len(places)))


def group_of(item):
    """One worker runs a whole group: a file, or the files that share a costly server."""
    folder = item.path.parent.name
    if folder in ("accounts", "gateway"):
        return folder
    if folder == "e2e" and "server" in item.fixturenames and not hasattr(item.module, "server"):
        return "smollm-server"
    return f"{folder}/{item.path.stem}"


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """A folder with a tiny random model of each family, by name."""
    return models.Folders(tmp_path_factory.mktemp("families"))


@pytest.fixture(scope="session")
def tiny(families):
    return families["llama2"]


@pytest.fixture(scope="session")
def smollm():
    return locate(models.SMOLLM).folder


@pytest.fixture(scope="session")
def meta(tmp_path_factory):
    """Two-shard checkpoints that fairscale's layers wrote, each beside what they computed."""
    from tests.unit.weights.fairscale_llama import write_releases  # fairscale is slow to import.

    root = tmp_path_factory.mktemp("meta")
    forks.on_ranks(2, write_releases, root)
    return root
