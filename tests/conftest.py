import os

import pytest
import torch

from llama_serve.weights.locate import locate
from tests import models

torch.set_num_threads(1)  # The models are tiny, and servers under test need the cores.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which any test may cause.


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """A folder with a tiny random model of each family, by name."""
    root = tmp_path_factory.mktemp("families")
    return {name: models.write_tiny(name, root / name) for name in models.FAMILIES}


@pytest.fixture(scope="session")
def tiny(families):
    return families["llama2"]


@pytest.fixture(scope="session")
def smollm():
    return locate(models.SMOLLM).folder


@pytest.fixture(scope="session")
def meta(tmp_path_factory):
    """Two-shard checkpoints that fairscale's layers wrote, each beside what they computed."""
    root = tmp_path_factory.mktemp("meta")
    models.torchrun(2, "tests.weights.fairscale_llama", root)
    return root
