import contextlib

import pytest

from tests.fuzz.rig import Rig


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    with contextlib.closing(Rig(tmp_path_factory.mktemp("rig"))) as rig:
        yield rig
