"""A NaN in one request corrupts its earlier KV blocks, which the prefix cache may have shared."""

import pytest

from llama_serve.engine.scheduler import NO_TOKEN_ERROR
from tests.support import drive, models
from tests.support.damage import POISON, with_nan_embedding

PREFIX = [*range(5, 53)]  # three blocks: enough for cuda to mix their tokens with the next
CLEAN = [*PREFIX, 7]


@pytest.fixture(scope="module")
def intact(families):
    return families["code-llama"]


@pytest.fixture(scope="module", params=[*drive.BACKENDS, "cuda"])
def model(request, intact, tmp_path_factory):
    folder = with_nan_embedding(intact, tmp_path_factory.mktemp("nan") / "model")
    return drive.load(folder, request.param)


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from Triton's interpreter
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_prefix_cache_hit_on_corrupt_blocks_is_recomputed(model, intact, is_cancelled):
    engine = drive.make_engine(model, overlap=True)
    bad, good = drive.greedy_jobs([[*PREFIX, POISON], CLEAN], 2)
    engine.add(bad)
    if is_cancelled:  # before its logits have been seen
        engine.step()
        engine.remove(bad.id)
    engine.add(good)
    outputs = drive.drain(engine)
    assert [t for o in outputs[good.id] for t in o.tokens] == models.oracle_greedy(intact, CLEAN, 2)
    if not is_cancelled:
        assert [(o.tokens, o.error) for o in outputs[bad.id]] == [([], NO_TOKEN_ERROR)]
