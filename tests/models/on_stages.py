"""Run on every rank: mixed traffic for two models through a pipeline, on each back end."""

import dataclasses
import random

import torch

from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.engine import Engine
from llama_serve.engine.loop import worker_loop
from llama_serve.engine.model_state import make_scheduler
from llama_serve.engine.pipeline import make_runner
from llama_serve.engine.sampling.grammar import GrammarCompiler, Matcher
from llama_serve.ipc.messages import Job, Sampling
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.family import TINY_SIZES
from llama_serve.layers.source import ModelSource
from llama_serve.models import mistral
from llama_serve.models.registry import open_model
from llama_serve.parallel import point_to_point
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import Command
from llama_serve.text.load import read_model_text
from llama_serve.weights.quantize_on_load import CHOICES
from tests.support import drive

TOKENS = random.Random(0).choices(range(3, 700), k=120)
FEW_TOKENS = dict.fromkeys([5, 6], 9.0)
SCORED = {"num_top_logprobs": 2, "score_prompt": True}
CONCURRENT = [
    Job(0, TOKENS[:45], 22, drive.GREEDY, **SCORED),
    Job(1, TOKENS[:40], 26, drive.GREEDY),
    Job(2, TOKENS[:20] + TOKENS[50:60], 20, Sampling(seed=1, repeat_penalty=1.3)),
    Job(3, [7], 20, Sampling(seed=2), grammar="start: /[a-f]{40}/"),
    Job(4, TOKENS[:100], 6, drive.GREEDY, model=1, **SCORED),
    Job(5, TOKENS[:70], 9, Sampling(seed=3, top_p=0.9), model=1),
    Job(6, TOKENS[:33], 0, drive.GREEDY, model=1),
]
CANCELLED = [Job(7, TOKENS[60:80], 80, Sampling(seed=5)), Job(8, TOKENS[5:], 9, model=1)]
DRAFTED = [
    Job(9, [5] * 20, 20, Sampling({5: 99.0}, temperature=0), max_draft_tokens=20),
    Job(10, [5, 6] * 9, 20, Sampling(FEW_TOKENS, seed=4), max_draft_tokens=20),
]
# With blocks to spare, the second reads the prefix that the first is writing in a step in flight.
SHARING = [Job(11, TOKENS[70:115], 3, drive.GREEDY), Job(12, TOKENS[70:110], 3, drive.GREEDY)]


def make_engine(folder, backend, groups, num_blocks):
    """Return an engine with two models. The second is wider, deeper and quantized."""
    first = open_model(folder)
    shape = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 5}
    types = ["full_attention", "sliding_attention"] * 3
    config = mistral.Config(**TINY_SIZES | shape, sliding_window=9, layer_types=types)
    second = ModelSource.random(mistral.FAMILY, config, torch.float32).quantized(CHOICES["int4"])
    states = []
    for source, group in zip((first, second), groups, strict=True):
        model = Decoder(source, drive.make_backend(backend, torch.float32, group))
        runner = make_runner(model, num_blocks, max_tokens=80)
        scheduler = make_scheduler(model, num_blocks, max_batch_size=8)
        states.append(drive.UntimedDrafts(runner, scheduler, TokenBudget(80)))
    return Engine(*states)


def serve(engine, folder):
    """Return each job's Outputs, and how many requests were preempted."""
    vocabulary = GrammarCompiler(read_model_text(folder), 701)._vocabulary
    outputs, preempted = {}, set()
    for jobs in ([CANCELLED[0], *CONCURRENT, CANCELLED[1]], DRAFTED, SHARING):
        for job in jobs:
            engine.add(job, Matcher(vocabulary, job.grammar) if job.grammar else None)
        while engine.is_busy:
            for output in engine.step():
                outputs.setdefault(output.id, []).append(output)
            for state in engine.models.values():
                state.scheduler.check_invariants()
                preempted |= {r.job.id for r in state.scheduler.waiting if r.started_at}
                for request in state.scheduler.running:
                    if request.job in CANCELLED and request.num_computed_tokens > 22:
                        engine.remove(request.job.id)
    for job in CANCELLED:
        outputs.pop(job.id, None)
    return outputs, len(preempted)


@torch.inference_mode()
def run_stages(num_stages, folder):
    point_to_point.BUFFER_WORDS = 2000  # so that prompts overflow it
    group = Group.join(torch.device("cpu"), timeout_s=120, num_stages=num_stages)
    # With gloo in NCCL's place, this takes the path that hidden states take between GPUs.
    as_nccl = group.with_nccl_pipeline()
    on_host = dataclasses.replace(as_nccl, device=torch.device("cuda")).on_host()
    results = {}
    for backend, groups in (("cpu", [group, group]), ("reference", [as_nccl, on_host])):
        engine = make_engine(folder, backend, groups, num_blocks=8)
        if group.world_rank:
            worker_loop(group, *(state.runner for state in engine.models.values()))
        else:
            results[backend] = serve(engine, folder)
            group.send(Command.STOP)
    group.leave()
    return results
