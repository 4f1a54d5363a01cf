"""Run on every rank: serves models that take only some of the ranks."""

import random
from typing import NamedTuple
from unittest import mock

import torch

from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.config.settings import Settings
from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.loop import worker_loop
from llama_serve.engine.model_state import make_scheduler
from llama_serve.engine.pipeline import make_runner
from llama_serve.engine.sampling.grammar import GrammarCompiler
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.warmup import warm_up
from llama_serve.engine.subset import AbsentDecoder
from llama_serve.errors import FatalError
from llama_serve.ipc.messages import Job, Sampling
from llama_serve.models.registry import open_model
from llama_serve.parallel.group import HOST, Group
from llama_serve.parallel.step import Command
from llama_serve.parallel.subsets import take_ranks
from llama_serve.text.load import read_served_text
from tests.models import with_images
from tests.support import drive
from tests.support.waiting import wait_until

TEXT = random.Random(0).choices(range(3, 700), k=170)
DRAFTS = {"max_draft_tokens": 3, "num_top_logprobs": 3}
ROUNDS = [
    [
        Job(0, TEXT[:90], 4, drive.GREEDY, num_top_logprobs=3, score_prompt=True),
        Job(1, TEXT[:5], 6, Sampling(seed=1), num_top_logprobs=3),
    ],
    [Job(2, TEXT[1:], 3, drive.GREEDY, num_top_logprobs=3)],  # Its first steps have no logits.
    [Job(3, TEXT[:5], 5, drive.GREEDY, grammar="start: /[0-9]{40}/", num_top_logprobs=3)],
    [Job(4, [7] * 20, 6, Sampling({7: 100.0}), **DRAFTS)],  # Its drafts are accepted.
    [Job(5, [7] * 20, 6, Sampling({7: 100.0}, frequency_penalty=40, seed=1), **DRAFTS)],  # Not all.
]
TOKEN_BUDGET = 80  # More rows than the head takes at once.


class Seen(NamedTuple):
    served: list  # `serve`'s result for each task
    cache_sizes: list
    num_new_groups: int  # when every task's ranks are taken again
    timeout_error: str


def load(folder, backend, group):
    if group.has_shard:
        return drive.load(folder, backend, group=group)
    return AbsentDecoder(open_model(folder), drive.make_backend(backend, group=group))


@torch.inference_mode()
def serve(folder, backend, group=drive.ALONE):
    """Return each job's Outputs."""
    model = load(folder, backend, group)
    runner = make_runner(model, 32, TOKEN_BUDGET)
    if group.world_rank:
        return worker_loop(group, runner)
    runner.is_done = lambda: False  # so that steps overlap, as on a GPU
    budget = TokenBudget(TOKEN_BUDGET)
    budget.next = lambda *_: TOKEN_BUDGET
    engine = drive.OneModel(runner, make_scheduler(model, 32, 4), budget)
    compiler = GrammarCompiler(read_served_text(folder, Settings()), model.config.vocab_size)
    outputs = {}
    for jobs in ROUNDS:
        for job in jobs:
            if job.grammar:
                compiler.add(job)
                engine.add(*wait_until(compiler.take_finished)[0])
            else:
                engine.add(job)
        outputs |= drive.drain(engine)
    group.send(Command.STOP)
    return outputs


@torch.inference_mode()
def size_caches(world, folder):
    """Return the blocks of a model on ranks 1 and 2, as on GPUs of which one may be nearly full."""
    sizes = []
    for full_rank in (None, 0, 2):
        model = load(folder, "cpu", take_ranks(world, (1, 2), 120))
        free = memory.GPU_MARGIN_BYTES + (2**20 if world.rank == full_rank else 2**30)
        gpu = memory.GpuMemory(total=2**34, free=free, held=0)
        with mock.patch.object(memory, "read_gpu_memory", return_value=gpu):
            ((_, limits),) = warm_up([(Settings(max_seq_len=64), model)])
        sizes.append(limits.num_blocks)
    return sizes


def wait_in_vain(world):
    """Return rank 0's error when rank 2, its only peer in a model, misses an all-reduce."""
    ops = CpuBackend(take_ranks(world, (0, 2), 120), torch.float32, num_threads=1, timeout_s=0.05)
    try:
        if world.rank == 0:
            ops.all_reduce(torch.zeros(1, 16))
    except FatalError as error:
        return str(error)


def serve_on_ranks(tasks, folder):
    """Each task is a folder, a back end and ranks."""
    world = Group.join(HOST, timeout_s=120)
    served = [serve(path, backend, take_ranks(world, ranks, 120)) for path, backend, ranks in tasks]
    sizes, num_groups = size_caches(world, folder), torch.distributed.get_pg_count()
    for _, _, ranks in tasks:
        take_ranks(world, ranks, 120)
    num_new_groups = torch.distributed.get_pg_count() - num_groups
    seen = Seen(served, sizes, num_new_groups, wait_in_vain(world))
    world.leave()
    return seen


@torch.inference_mode()
def serve_images_on_ranks(tasks):
    """For each task of (folder, back end, ranks, prompts), return `with_images.serve`'s result."""
    world, situation = Group.join(HOST, timeout_s=120), with_images.SITUATIONS["all at once"]
    results = [
        with_images.serve(load(folder, backend, take_ranks(world, ranks, 120)), situation, prompts)
        for folder, backend, ranks, prompts in tasks
    ]
    world.leave()
    return results
