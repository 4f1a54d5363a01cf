"""Run on every rank: puts each model through the contract's situations, and returns what it saw."""

import random
from dataclasses import dataclass

import torch

from llama_serve.engine.cache.groups import count_window_blocks
from llama_serve.engine.loop import worker_loop
from llama_serve.ipc.messages import Job
from llama_serve.parallel.step import BLOCK_SIZE, Command
from tests.support import drive
from tests.support.drafts import script_drafts

_TOKENS = random.Random(0).choices(range(3, 700), k=120)
PROMPTS = [_TOKENS[:45], _TOKENS[:32], _TOKENS[:20] + _TOKENS[50:60], _TOKENS[99:100]]
PROMPTS.append(_TOKENS[30:115])  # several times as long as a tiny variant's window
NUM_TOKENS = 6
TEXT = _TOKENS[:96]


@dataclass(frozen=True)
class Situation:
    """The prompts arrive together, and in each later round again, when the prefix cache is warm."""

    engine_options: dict
    num_rounds: int = 2
    has_drafts: bool = False
    prompts: tuple = (0, 1, 2, 3)
    reuses_window_blocks: bool = False  # whether each sliding pool holds only one window


SITUATIONS = {
    "whole": Situation({}),
    "chunked and overlapped": Situation({"token_budget": 13, "overlap": True}),
    "preempted": Situation({"num_blocks": 4, "overlap": True}),
    "drafted": Situation({}, has_drafts=True),
    # For Triton's interpreter, which is slow: chunks, a prefix hit, preemption and drafts in one.
    "all at once": Situation({"token_budget": 24, "num_blocks": 3}, 1, True, prompts=(2, 1)),
    # Under LongRoPE a reply is computed again in mid-way, and only this order leaves two drafts.
    "all at once, reversed": Situation({"token_budget": 24, "num_blocks": 3}, 1, True, (1, 2)),
    # Added to a model's other situations if it has a sliding window, except on the slow cuda.
    "sliding": Situation({"token_budget": 40, "overlap": True}, 2, True, (4,), True),
}


@dataclass
class Outcome:
    replies: list  # for each job: the index of its prompt, its tokens, and their logits
    num_cached_tokens: int
    num_preemptions: int
    num_drafted: int
    num_accepted: int


class HalfRightDrafter:
    """Proposes the true next token, and then two wrong ones."""

    def __init__(self, text):
        self.text = text

    def __call__(self, tokens, limit):
        right, *others = self.text[len(tokens) :][:3]
        return [right, *(token ^ 1 if token < 700 else 3 for token in others)][:limit]


def run_situation(model, situation, true_replies):
    options = situation.engine_options
    if situation.reuses_window_blocks:
        pools = [count_window_blocks(window) if window else 16 for window in model.cache.windows]
        assert min(pools) * BLOCK_SIZE < len(PROMPTS[4]), "this window is too long to slide"
        options = options | {"num_blocks": pools}
    engine = drive.make_engine(model, **options)
    group = engine.runner.group
    if group.rank > 0:
        return worker_loop(group, engine.runner)
    asked, outputs = [], {}
    for _ in range(situation.num_rounds):
        for index in situation.prompts:
            limit = 3 if situation.has_drafts else 0
            job = Job(len(asked), PROMPTS[index], NUM_TOKENS, drive.GREEDY, max_draft_tokens=limit)
            engine.add(job)
            drafter = HalfRightDrafter(PROMPTS[index] + true_replies[index])
            script_drafts(engine.scheduler, job, drafter)
            asked.append(index)
        outputs |= drive.drain(engine)
    group.send(Command.STOP)

    replies = []
    for job_id, index in enumerate(asked):
        tokens = [token for output in outputs[job_id] for token in output.tokens]
        seen, last = engine.runner.at_position[job_id], len(PROMPTS[index]) - 1
        replies.append((index, tokens, torch.stack([seen[last + i] for i in range(len(tokens))])))
    every = [output for each in outputs.values() for output in each]
    return Outcome(
        replies,
        sum(each[0].num_cached_tokens for each in outputs.values()),
        engine.scheduler.num_preemptions,
        sum(output.num_drafted for output in every),
        sum(output.num_accepted for output in every),
    )


@dataclass(frozen=True)
class Task:
    """What to compute with one model on one back end."""

    path: object
    backend: str
    situations: tuple = ()
    true_replies: tuple = ()  # to each of PROMPTS, for drafts
    text_dtype: torch.dtype | None = None  # also the logits of TEXT, in this dtype


@torch.inference_mode()
def run_tasks(tasks):
    """For each task: its Outcomes by situation, and the logits of TEXT."""
    results = []
    with drive.join_group(tasks[0].backend) as group:
        for task in tasks:
            outcomes, logits = {}, None
            if task.situations:
                model = drive.load(task.path, task.backend, torch.float32, group)
                slides = any(model.cache.windows) and task.backend != "cuda"
                for name in [*task.situations, *["sliding"] * slides]:
                    outcomes[name] = run_situation(model, SITUATIONS[name], task.true_replies)
            if task.text_dtype:
                model = drive.load(task.path, task.backend, task.text_dtype, group)
                logits = drive.all_logits(model, TEXT).cpu()
            results.append((outcomes, logits))
    return results
