"""Run on every rank: serves prompts with images in several situations, and returns the Outputs."""

from dataclasses import dataclass

import torch
from msgspec.structs import replace

from llama_serve.engine.bidirectional import count_largest_step
from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.loop import worker_loop
from llama_serve.engine.model_state import make_scheduler
from llama_serve.engine.pipeline import make_runner
from llama_serve.ipc.messages import Job
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import Command, count_blocks
from tests.models.on_ranks import HalfRightDrafter
from tests.support import drive
from tests.support.drafts import script_drafts

TWO_IMAGES, ONE_IMAGE, OTHER_IMAGE, TEXT = EVERY_PROMPT = range(4)


@dataclass(frozen=True)
class Prompt:
    job: Job
    rows: dict  # by digest
    reply: list  # transformers' greedy tokens


@dataclass(frozen=True)
class Situation:
    rounds: tuple  # of prompts that arrive together
    token_budget: int = 512
    is_tight: bool = False  # whether the cache holds only the longest prompt and its reply
    has_drafts: bool = False


SITUATIONS = {
    "whole, then cached": Situation(([ONE_IMAGE], [OTHER_IMAGE], EVERY_PROMPT)),
    "chunked": Situation((EVERY_PROMPT, [ONE_IMAGE]), token_budget=7),
    "preempted": Situation(([ONE_IMAGE, TEXT], EVERY_PROMPT), token_budget=30, is_tight=True),
    "drafted": Situation((EVERY_PROMPT,), has_drafts=True),
    # For Triton's interpreter and for gloo, which are slow.
    "alone": Situation(([ONE_IMAGE],), token_budget=60, has_drafts=True),
    "all at once": Situation(([TEXT, ONE_IMAGE], [ONE_IMAGE]), token_budget=30, has_drafts=True),
}


def serve(model, situation, prompts):
    """Return (the prompt's index, its Outputs) for each job, and how many were preempted."""
    longest = max(len(prompt.job.prompt) + prompt.job.max_tokens for prompt in prompts)
    num_blocks = count_blocks(longest) if situation.is_tight else 64
    runner = make_runner(model, num_blocks, count_largest_step(model, situation.token_budget, 4))
    if runner.group.world_rank:
        return worker_loop(runner.group, runner)
    runner.is_done = lambda: False  # so that steps overlap, as on a GPU
    scheduler = make_scheduler(model, num_blocks, max_batch_size=4)
    engine = drive.OneModel(runner, scheduler, TokenBudget(situation.token_budget))
    state, asked, outputs = engine.models[0], [], {}
    for indices in situation.rounds:
        for index in indices:
            prompt = prompts[index]
            job = replace(prompt.job, id=len(asked), max_draft_tokens=3 * situation.has_drafts)
            state.image_rows = prompt.rows
            engine.add(state.hold_images(job))
            script_drafts(scheduler, job, HalfRightDrafter(job.prompt + prompt.reply))
            asked.append(index)
        outputs |= drive.drain(engine)
    runner.group.send(Command.STOP)
    return [(index, outputs[i]) for i, index in enumerate(asked)], scheduler.num_preemptions


@torch.inference_mode()
def serve_on_ranks(num_stages, tasks):
    """For each task of (folder, back end, prompts), return `serve`'s result."""
    group = Group.join(torch.device("cpu"), timeout_s=120, num_stages=num_stages)
    results = [
        serve(drive.load(folder, backend, group=group), SITUATIONS["all at once"], prompts)
        for folder, backend, prompts in tasks
    ]
    group.leave()
    return results
