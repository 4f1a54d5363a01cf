"""Runs the real engine without a facade, keeping the logits that each token came from."""

from collections import defaultdict

import torch

from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.engine import Engine
from llama_serve.engine.model_state import ModelState
from llama_serve.engine.runner import Runner
from llama_serve.engine.scheduler import Scheduler
from llama_serve.ipc.messages import Job, Sampling
from llama_serve.models.decoder import Decoder
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import Step
from llama_serve.weights.locate import open_checkpoint

ALONE = Group(torch.device("cpu"))
BACKENDS = ["reference", "cpu"]
GREEDY = Sampling(temperature=0)
MAX_TOKENS = 512


def make_backend(name, dtype=torch.float32, group=ALONE):
    if name == "reference":
        return ReferenceBackend(group, dtype)
    return CpuBackend(group, dtype, num_threads=2 if group.size == 1 else 1, timeout_s=120)


def load(folder, backend, dtype=torch.float32, group=ALONE):
    return Decoder(open_checkpoint(folder), make_backend(backend, dtype, group))


class SpyRunner(Runner):
    """With `overlap`, it acts like a GPU: no step is ever done before the next is submitted."""

    def __init__(self, model, num_blocks, overlap=False):
        super().__init__(model, num_blocks, MAX_TOKENS)
        self.overlap = overlap
        self.seen = defaultdict(list)
        self.steps = []
        self._sampled = iter(())

    def submit(self, plan):
        self._sampled = iter(plan.sampled)
        self.steps.append(plan.step)
        super().submit(plan)

    def logits(self, step, parcel=None):
        for chunk in super().logits(step, parcel):
            for row, (request, _) in zip(chunk, self._sampled, strict=False):
                self.seen[request.job.id].append(row.clone())
            yield chunk

    def is_done(self):
        return not self.overlap


class OneModel(Engine):
    def __init__(self, runner, scheduler, budget):
        super().__init__(ModelState(runner, scheduler, budget))
        self.runner, self.scheduler = runner, scheduler


def make_engine(model, num_blocks=256, token_budget=MAX_TOKENS, overlap=False, max_batch_size=128):
    runner = SpyRunner(model, num_blocks, overlap)
    return OneModel(runner, Scheduler(num_blocks, max_batch_size), TokenBudget(token_budget))


def drain(engine):
    """Each job's Outputs, by its id."""
    outputs = {job_id: [] for job_id in engine.scheduler.requests}
    while engine.is_busy:
        for output in engine.step():
            outputs[output.id].append(output)
        engine.scheduler.check_invariants()
    assert engine.scheduler.blocks.num_free == engine.scheduler.blocks.num_blocks
    return outputs


def generate(engine, jobs):
    """Each job's tokens, when they all arrive together."""
    for job in jobs:
        engine.scheduler.add(job)
    return [[t for output in outputs for t in output.tokens] for outputs in drain(engine).values()]


def greedy_jobs(prompts, max_tokens, first_id=0):
    return [Job(i, list(prompt), max_tokens, GREEDY) for i, prompt in enumerate(prompts, first_id)]


def all_logits(model, tokens):
    """Every rank must call it. The pages are in reverse, so that their order has to be heeded."""
    table = list(reversed(range(len(tokens) // 16 + 1)))
    runner = Runner(model, len(table), len(tokens))
    return torch.cat(list(runner.logits(Step.of([tokens], [0], [table], range(len(tokens))))))
