import pytest

from tests.support import models
from tests.support.servers import INSTALLED, serving


@pytest.fixture(scope="session")
def server():
    """The real SmolLM2 on two ranks, shared by every test that leaves it running."""
    flags = f"--model {models.SMOLLM} --ranks 2 --dtype float32 --backend cpu --max-batch-size 4"
    with serving(INSTALLED, *flags.split()) as server:
        yield server
