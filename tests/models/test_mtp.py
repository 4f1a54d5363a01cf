"""MTP heads compute what transformers does, whatever the engine does, and change no reply."""

import random
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch

from llama_serve.engine.images import HeldImage
from llama_serve.ipc.messages import Job, Rows, Sampling
from llama_serve.models.registry import FAMILIES
from tests.models.with_mtp import Task, run_tasks
from tests.support import drive, forks, mtp_heads

NAMES = [next(iter(family.tiny)) for family in FAMILIES if family.mtp]
_TOKENS = random.Random(0).choices(range(3, 700), k=60)
# The second and third share blocks with the first, and go on otherwise right after them.
PROMPTS = [_TOKENS[:45], _TOKENS[:32] + _TOKENS[50:55], _TOKENS[:16] + _TOKENS[46:59]]
NUM_TOKENS = 9


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    return cache(lambda name: mtp_heads.write(name, tmp_path_factory.mktemp(name)))


def plain_replies(task):
    """From the model without its head."""
    engine = drive.make_engine(drive.load(task.path, "cpu"))
    jobs = [Job(id, p, task.num_tokens, task.sampling) for id, p in enumerate(task.prompts)]
    with torch.inference_mode():
        return drive.generate(engine, jobs)


@cache
def forced(folder):
    """A task with forced drafts, the replies that it must give, and the head's oracle."""
    replies = plain_replies(task := Task(folder, PROMPTS, NUM_TOKENS))
    texts = [prompt + reply for prompt, reply in zip(PROMPTS, replies, strict=True)]
    return replace(task, texts=texts), 2 * replies, mtp_heads.Oracle(folder)


def check(outcome, replies, oracle, tolerance=1e-3):
    assert outcome.replies == replies
    assert any(num_drafted == 2 for _, num_drafted, _ in outcome.logits)
    assert any(output.num_accepted for own in outcome.outputs for output in own)
    for tokens, num_drafted, logits in outcome.logits:
        expected = oracle.logits(tokens, num_drafted)
        torch.testing.assert_close(torch.stack(logits), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", [*NAMES, "qwen3_5"])
def test_a_heads_logits_are_transformers_from_safetensors_and_gguf(write, name):
    folder, *files = write(name)
    task, replies, oracle = forced(folder)
    from_files = (replace(task, path=file, backend="reference", overlaps=True) for file in files)
    for outcome in run_tasks([task, *from_files]):
        check(outcome, replies, oracle)
        assert [own[0].num_cached_tokens for own in outcome.outputs[3:]] == [32, 32, 16]


@pytest.mark.parametrize("name", ["glm4_moe", "qwen4_moe_text"])
def test_a_head_stays_right_in_chunks_after_preemption_and_on_two_ranks(write, name):
    task, replies, oracle = forced(write(name)[0])
    tasks = [replace(task, token_budget=13, overlaps=True), replace(task, num_blocks=5)]
    tasks.append(replace(task, shares=(1, 3)))
    chunked, preempted, unequal = forks.on_ranks(2, run_tasks, tasks)
    check(chunked, replies, oracle)
    check(preempted, replies, oracle)
    check(unequal, replies, oracle)
    assert preempted.num_preemptions


def test_a_head_takes_an_images_rows_and_positions(write):
    """The image's rows are the embeddings of tokens 3 to 8, which the oracle is given as such."""
    task, _, oracle = forced(write("qwen3_5_text")[0])
    rows = oracle.model.get_input_embeddings().weight[_TOKENS[3:9]].detach().numpy().tobytes()
    where = {"digest": b"1", "spans": [(3, 9)], "grid": (2, 3), "is_bidirectional": False}
    image = HeldImage(**where, rows=Rows(data=rows, dtype="float32"))
    prompt = [*_TOKENS[:3], *[7] * 6, *_TOKENS[9:45]]
    task = replace(task, prompts=[prompt], texts=task.texts[:1], images=(image,), token_budget=7)
    (outcome,) = run_tasks([task])
    grid = torch.tensor([[0] * 6, [0, 0, 0, 1, 1, 1], [0, 1, 2] * 2])
    parts = torch.arange(3).expand(3, -1), 3 + grid, torch.arange(6, 60).expand(3, -1)
    positions = torch.cat(parts, dim=1)[:, None]
    assert outcome.logits
    for tokens, num_drafted, logits in outcome.logits:
        expected = oracle.logits((*_TOKENS[:9], *tokens[9:]), num_drafted, positions)
        torch.testing.assert_close(torch.stack(logits), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_a_right_head_gives_several_tokens_a_step_and_a_random_one_changes_nothing(
    write, tmp_path, num_ranks
):
    wrong = write("qwen3_5_text")[0]
    mtp_heads.edit_tensors(
        right := shutil.copytree(wrong, tmp_path / "right"), mtp_heads.make_bigrams
    )
    unrepeated = Sampling(temperature=0, presence_penalty=1e4)  # N-grams then have no match.
    greedy = Task(right, PROMPTS[:1], 40, overlaps=True, sampling=unrepeated)
    sampled = replace(greedy, sampling=Sampling(temperature=9, seed=3))
    tasks = [greedy, sampled, replace(greedy, path=wrong), replace(sampled, path=wrong)]
    outcomes = forks.on_ranks(2, run_tasks, tasks) if num_ranks > 1 else run_tasks(tasks)
    for task, outcome in zip(tasks, outcomes, strict=True):
        assert outcome.replies == 2 * plain_replies(task)
    for cold, warm in (outcome.outputs for outcome in outcomes[:2]):
        assert warm[0].num_cached_tokens == 32
        assert max(len(cold), len(warm)) <= 40 / 2
    by_right, by_wrong = (sum(o.num_accepted for o in outcomes[i].outputs[1]) for i in (0, 2))
    assert by_right >= 20 > 4 * by_wrong
