"""Run on every rank: puts each model through every situation, and returns what it saw."""

import random
from itertools import cycle

import torch

from llama_serve.engine.loop import worker_loop
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import Command
from tests.support import drive

_TOKENS = random.Random(0).choices(range(3, 700), k=120)
PROMPTS = [_TOKENS[:45], _TOKENS[:32], _TOKENS[:20] + _TOKENS[50:60], _TOKENS[99:100]]
NUM_TOKENS = 6
SITUATIONS = {
    "together": {},
    "chunked and overlapped": {"token_budget": 13, "overlap": True},
    "preempted": {"num_blocks": 4, "overlap": True},
}
TEXT = _TOKENS[:96]


def run_situation(model, options):
    """(tokens, logits) for each prompt with a cold cache, then for each with a warm one."""
    engine = drive.make_engine(model, **options)
    group = engine.runner.group
    if group.rank > 0:
        return worker_loop(group, engine.runner)
    replies = drive.generate(engine, drive.greedy_jobs(PROMPTS, NUM_TOKENS))
    replies += drive.generate(engine, drive.greedy_jobs(PROMPTS, NUM_TOKENS, len(PROMPTS)))
    group.send(Command.STOP)
    return [(tokens, torch.stack(engine.runner.seen[i])) for i, tokens in enumerate(replies)]


@torch.inference_mode()
def run_models(folders):
    group = Group.join(torch.device("cpu"), timeout_s=300)
    results = {}
    for folder, turn in zip(folders, cycle(SITUATIONS)):
        for backend in drive.BACKENDS:
            model = drive.load(folder, backend, torch.float32, group)
            situations = list(SITUATIONS)
            # A real model is slow, and so is gloo. The scheduler treats all models alike.
            if model.config.num_layers >= 8:
                situations = ["together"]
            elif backend == "reference" and group.size > 1:
                situations = [turn]
            runs = {name: run_situation(model, SITUATIONS[name]) for name in situations}
            model = drive.load(folder, backend, torch.bfloat16, group)
            results[folder, backend] = runs, drive.all_logits(model, TEXT)
    group.leave()
    return results
