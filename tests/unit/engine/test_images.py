"""Images in the engine, with no model: their rows' lifetime, and steps that never cut them."""

import random
import socket
from itertools import count, pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from llama_serve.engine import bidirectional, loop
from llama_serve.engine.bidirectional import MAX_SPAN_TOKENS, BidirectionalBatch
from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.cache.groups import count_window_blocks
from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.engine import Engine
from llama_serve.engine.images import ImageError
from llama_serve.engine.model_state import ModelState
from llama_serve.engine.request import Request
from llama_serve.engine.scheduler import Scheduler
from llama_serve.ipc.messages import DropRows, Job, KeepRows, Outputs, PromptImage, Rows, ToEngine
from llama_serve.ipc.pipe import Pipe
from tests.unit.engine.test_scheduler import FakeDevice, continuation

PAD = 4


def make_state(pools=4000, windows=(None,), max_batch_size=8):
    """Its model's embeddings are one number wide."""
    scheduler = Scheduler(CacheManager(pools, windows), max_batch_size, "cpu", BidirectionalBatch)
    model = SimpleNamespace(config=SimpleNamespace(hidden_size=1), has_bidirectional_images=True)
    return ModelState(SimpleNamespace(model=model), scheduler, TokenBudget(64))


def image_job(state, job_id, parts, max_tokens=1, **options):
    """Each part is a list of ids, or an image as (the value of its rows, their number)."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, tuple):
            digest = repr(part).encode()
            state.image_rows[digest] = Rows(np.full(part[1], part[0], "f4").tobytes(), "float32")
            images.append(PromptImage(digest, [(len(prompt), len(prompt) + part[1])]))
        prompt += [PAD] * part[1] if isinstance(part, tuple) else part
    return state.hold_images(Job(job_id, prompt, max_tokens, images=images, **options))


def run_step(scheduler, token_budget):
    """Return the step's size, and the ids of the jobs that it finishes."""
    if not (scheduled := scheduler.schedule(token_budget)):
        return 0, []
    outputs = scheduler.update(scheduled, [0] * len(scheduled.sampled), {})
    return len(scheduled.step.token_ids), [output.id for output in outputs if output.finish]


def receive(state, *messages):
    """Return the jobs that wait for their grammars, and the Outputs that the API server gets."""
    ours, theirs = (end.detach() for end in socket.socketpair())
    api_server, pipe, compiler = (
        Pipe(theirs, Outputs),
        Pipe(ours, ToEngine),
        Mock(take_finished=list),
    )
    for message in messages:
        api_server.send(message)
    loop._receive_messages(Engine(state), {0: compiler}, pipe, None)
    outputs = api_server.receive().items if api_server.poll() else []
    return [call.args[0] for call in compiler.add.call_args_list], outputs


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_job_keeps_its_rows_while_it_waits_for_its_grammar(dtype):
    values, state = torch.tensor([1.5, -300, 0.3]).to(getattr(torch, dtype)), make_state()
    rows = Rows(values.view(torch.uint8).numpy().tobytes(), dtype)
    job = Job(0, [PAD] * 5, 1, grammar="start: /a/", images=[PromptImage(b"a", [(0, 1), (2, 4)])])
    of_an_unloaded_model = KeepRows(7, b"a", rows), DropRows(7, b"a")
    (held,), _ = receive(
        state, KeepRows(0, b"a", rows), job, DropRows(0, b"a"), *of_an_unloaded_model
    )
    assert not state.image_rows
    state.scheduler.add(held)
    step = state.scheduler.schedule(64).step
    assert step.image_tokens.tolist() == [0, 2, 3]
    assert step.image_rows.ravel().tolist() == values.tolist()


@pytest.mark.parametrize(
    ("digest", "num_tokens", "num_values", "message"),
    [
        (b"other", 4, 4, "was not sent the embeddings of image 1"),
        (b"a", 4, 8, "has 8 embedding values, but its 4 tokens take 1 each"),
        (b"a", 1121, 1121, "1121 tokens is over the limit of 1120"),
        (b"a", 280, 280, "280 tokens does not fit its sliding window's KV cache"),
    ],
)
def test_an_image_that_can_never_run_ends_its_job(digest, num_tokens, num_values, message):
    state = make_state([400, count_window_blocks(64) + 16], (None, 64))
    job = Job(3, [PAD] * 2000, 1, images=[PromptImage(digest, [(9, 9 + num_tokens)])])
    _, (output,) = receive(state, KeepRows(0, b"a", Rows(bytes(4 * num_values), "float32")), job)
    assert (output.id, output.finish) == (3, "error")
    assert message in output.error
    assert not state.scheduler.requests


def test_only_the_blocks_before_an_image_are_shared_with_another_image_or_with_text():
    state, before, after = make_state(), [1] * 40, [2] * 30
    middles = (9, 10), (8, 10), [PAD] * 10, (9, 10)
    requests = [Request(image_job(state, 0, [before, middle, after])) for middle in middles]
    assert [len({r.block_hash(index) for r in requests}) for index in range(5)] == [1, 1, 3, 3, 3]


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_ends_with_the_right_replies_and_no_image_cut(seed, monkeypatch):
    """The device reads a row's value as a token id, so it notices KV that another image wrote."""
    monkeypatch.setattr(bidirectional, "MAX_SPAN_TOKENS", 50)
    rng, windows = random.Random(seed), [(None, 17), (9,), (None,)][seed % 3]
    pools = [(count_window_blocks(w) + 2 if w else 13) + rng.choice([0, 2, 20]) for w in windows]
    state, device = make_state(pools, windows, rng.randint(1, 6)), FakeDevice(windows)
    scheduler, texts = state.scheduler, [rng.choices(range(4), k=n) for n in (0, 1, 9, 30)]
    expected, replies, spans = {}, {}, [(5, 2), (6, 25), (7, 25), (8, 50)]
    for _ in range(5000):
        if len(expected) < 25 and rng.random() < 0.3:
            parts = [rng.choice(each) for each in (texts, spans + texts, texts, spans)]
            owner = rng.choice("abc"[: 1 + seed % 4])
            try:
                job = image_job(state, len(expected), parts, rng.randint(1, 30), owner=owner)
            except ImageError:
                continue
            seen = [[part[0]] * part[1] if isinstance(part, tuple) else part for part in parts]
            prompt = [token for part in seen for token in part]
            expected[job.id], replies[job.id] = continuation(Job(0, prompt, job.max_tokens)), []
            scheduler.add(job)
        budget = rng.choice([1, 5, 40, 200])
        if scheduled := scheduler.schedule(budget):
            step = scheduled.step  # `with_images` has asserted that no span is cut.
            assert len(step.token_ids) <= max(budget, 50 + scheduler.batch.max_size)
            step.token_ids[step.image_tokens] = step.image_rows.ravel()
            for output in scheduler.update(scheduled, device.run(step), {}):
                replies[output.id] += output.tokens
        scheduler.check_invariants()
        if len(expected) == 25 and not scheduler.requests:
            break
    assert replies == expected
    assert scheduler.cache.is_idle


def test_a_large_image_gets_its_step_while_two_owners_keep_prefilling_text():
    state, ids = make_state(), count(1)
    scheduler, finished = state.scheduler, []
    scheduler.add(Job(next(ids), [1] * 20_000, 1, owner="b"))
    for step in range(8):
        scheduler.add(Job(next(ids), [10 + step] * 400, 1, owner="a"))
        if step == 1:
            scheduler.add(image_job(state, 0, [(9, MAX_SPAN_TOKENS)], owner="a", priority=-1))
        finished += run_step(scheduler, 576)[1]
    assert 0 in finished


def test_a_reply_gets_as_many_steps_as_if_images_were_cut():
    state = make_state()
    state.scheduler.add(Job(0, [1], 1000))
    state.scheduler.add(image_job(state, 1, [(value, 256) for value in range(4)]))
    sizes = []
    while 1 in state.scheduler.requests:
        sizes.append(run_step(state.scheduler, 32)[0])
    large = [index for index, size in enumerate(sizes) if size > 32]
    assert [later - earlier for earlier, later in pairwise(large)] == [256 // 32 + 1] * 3
