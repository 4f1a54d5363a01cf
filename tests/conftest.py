import gc
import os
from pathlib import Path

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
    "weights/test_mxfp4",
]
# Folders and files that the quick tier leaves out. Single tests have `pytest.mark.slow`.
SLOW = [
    "e2e",
    "fuzz",
    "http/accounts",
    "http/api/test_connections.py",
    "http/api/test_draining.py",
    "http/api/test_life_cycle.py",
    "http/api/test_log.py",
    "http/api/test_memory.py",
    "http/api/test_panics.py",
    "http/gateway",
    "http/ui",
    "kernels",
    "models/test_pipeline.py",
    "models/test_recurrent_traffic.py",
    "released/test_http.py",
    "unit/benchmarks",
    "unit/engine/test_gpu_memory.py",
    "unit/engine/test_nan.py",
    "unit/engine/test_preview.py",
    "unit/engine/test_self_test.py",
    "unit/files/test_model_kind.py",
    "unit/hf_worker",
    "unit/text/test_gbnf.py",
    "unit/text/test_gguf.py",
    "unit/text/test_learned_tools.py",
    "unit/weights/test_codecs.py",
    "unit/weights/test_experts.py",
    "unit/weights/test_gguf.py",
    "unit/weights/test_hybrids.py",
    "unit/weights/test_mxfp4.py",
    "unit/weights/test_overwritten_files.py",
    "unit/weights/test_quantized_folders.py",
]


def is_slow(path):
    return any(path.is_relative_to(Path(__file__).parent / place) for place in SLOW)


def is_quick_tier(config):
    return config.option.markexpr == "not slow"


def pytest_ignore_collect(collection_path, config):
    """The quick tier does not even import slow files, whose libraries take seconds to load."""
    return True if is_quick_tier(config) and is_slow(collection_path) else None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """A server takes most of a GPU's memory, so two cannot share one."""
    return 0 if torch.cuda.is_available() else 2


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Imports make millions of objects that stay, and the collector need never walk them."""
    gc.disable()
    try:
        is_whole_suite = session.config.args == ["tests"] and not is_quick_tier(session.config)
        if os.getenv("PYTEST_XDIST_WORKER") == "gw1" and is_whole_suite:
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
    for item in items:
        if is_slow(item.path):
            item.add_marker(pytest.mark.slow)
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
