"""Runs the real engine without an API server, keeping the logits that each token came from."""

import os
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.engine import Engine
from llama_serve.engine.model_state import ModelState, make_scheduler
from llama_serve.engine.runner import Runner
from llama_serve.ipc.messages import Job, Sampling
from llama_serve.layers.decoder import Decoder
from llama_serve.models.registry import open_model
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import Step

ALONE = Group(torch.device("cpu"))
BACKENDS = ["reference", "cpu"]
GREEDY = Sampling(temperature=0)
MAX_TOKENS = 512


def choose_device(backend):
    has_gpu = backend == "cuda" and torch.cuda.is_available()
    return torch.device("cuda", 0) if has_gpu else torch.device("cpu")


@contextmanager
def join_group(backend):
    """Yield torchrun's ranks, or this process alone. Ranks that share a GPU must use gloo."""
    device = choose_device(backend)
    if "WORLD_SIZE" not in os.environ:
        yield Group(device)
        return
    group = Group.join(device, 300, "gloo")
    yield group
    group.leave()


def make_backend(name, dtype=torch.float32, group=ALONE):
    if name == "cuda":  # Imported late, since Triton reads TRITON_INTERPRET when it is imported.
        from llama_serve.backends.cuda.backend import CudaBackend
        from tests.kernels.cuda import interpreter  # noqa: F401

        return CudaBackend(Group(choose_device(name)) if group is ALONE else group, dtype)
    if name == "reference":
        return ReferenceBackend(group, dtype)
    return CpuBackend(group, dtype, num_threads=2 if group.size == 1 else 1, timeout_s=120)


def load(folder, backend, dtype=torch.float32, group=ALONE):
    return Decoder(open_model(folder), make_backend(backend, dtype, group))


class SpyRunner(Runner):
    """Records steps and logits. With `overlap` it acts like a GPU, where a step ends late.

    No step is then done before the next is submitted.
    """

    def __init__(self, model, num_blocks, overlap=False):
        super().__init__(model, num_blocks, MAX_TOKENS)
        self.overlap = overlap
        self.seen = defaultdict(list)  # by job id
        self.at_position = defaultdict(dict)  # only the latest row for each position
        self.steps = []
        self._sampled = iter(())

    def submit(self, scheduled):
        self._record_step(scheduled)
        super().submit(scheduled)

    def submit_layers(self, scheduled):
        self._record_step(scheduled)
        return super().submit_layers(scheduled)

    def _record_step(self, scheduled):
        self._sampled = zip(
            scheduled.sampled, scheduled.step.positions[scheduled.step.logit_rows], strict=False
        )
        self.steps.append(scheduled.step)

    def logits(self, step, upload=None):
        return self._record_logits(super().logits(step, upload))

    def _record_logits(self, chunks):
        for chunk in chunks:
            for row, ((request, _), position) in zip(chunk, self._sampled, strict=False):
                self.seen[request.job.id].append(copy := row.to("cpu", copy=True))
                self.at_position[request.job.id][position] = copy
            yield chunk

    def is_done(self):
        return not self.overlap


class UntimedDrafts(ModelState):
    """Its drafts do not depend on how long steps take."""

    def observe_time(self, scheduled, elapsed_s):
        self.budget.observe(len(scheduled.step.token_ids), elapsed_s)


class OneModel(Engine):
    def __init__(self, runner, scheduler, budget):
        super().__init__(UntimedDrafts(runner, scheduler, budget))
        self.runner, self.scheduler = runner, scheduler


def make_engine(model, num_blocks=256, token_budget=MAX_TOKENS, overlap=False, max_batch_size=128):
    runner = SpyRunner(model, num_blocks, overlap)
    scheduler = make_scheduler(model, num_blocks, max_batch_size)
    return OneModel(runner, scheduler, TokenBudget(token_budget))


def drain(engine):
    """Step until the engine is idle, checking invariants. Return each job's Outputs, by job id."""
    outputs = {job_id: [] for job_id in engine.scheduler.requests}
    while engine.is_busy:
        for output in engine.step():
            outputs[output.id].append(output)
        engine.scheduler.check_invariants()
    assert engine.scheduler.cache.is_idle
    return outputs


def generate(engine, jobs):
    """Add the jobs all at once, and return each job's output tokens."""
    for job in jobs:
        engine.scheduler.add(job)
    return [[t for output in outputs for t in output.tokens] for outputs in drain(engine).values()]


def greedy_jobs(prompts, max_tokens, first_id=0):
    return [Job(i, list(prompt), max_tokens, GREEDY) for i, prompt in enumerate(prompts, first_id)]


def all_logits(model, tokens):
    """Return the logits at every position of `tokens`. Every rank must call this.

    The block table is reversed, so that a back end that ignores it fails.
    """
    table = list(reversed(range(len(tokens) // 16 + 1)))
    runner = Runner(model, len(table), len(tokens))
    step = Step.of([tokens], [0], [table], range(len(tokens)))
    if len(tokens) > (model.short_context or len(tokens)):
        step = replace(step, rope_variants=np.ones(len(tokens), np.int32))
    return torch.cat(list(runner.logits(step)))
