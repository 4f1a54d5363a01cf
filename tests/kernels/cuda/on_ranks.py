"""Generates with a tiny model through the real engine, on one rank or on several."""

import os

import torch

from llama_serve.backends.cuda.backend import CudaBackend
from llama_serve.engine.loop import worker_loop
from llama_serve.ipc.messages import Job, Sampling
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import Command
from tests.kernels.cuda.device import HAS_GPU
from tests.support import drive
from tests.support.shapes import shaped

# On two ranks, the query heads split 2 + 1, and change sides in the second layer.
SHAPE = shaped(40, 70, heads=3, kv_heads=1, head_dim=12, windows=(None, 9), qk_norm=True)
# The second shares a block that the first fills in the same step.
PROMPTS = [list(range(49)), [*range(16), 99], [5]]
NUM_TOKENS = 3


def generate(ops):
    """On rank 0: the replies, and the logits that they came from. Every rank must call it."""
    engine = drive.make_engine(Decoder(ModelSource.random(*SHAPE, ops.dtype), ops), overlap=True)
    if ops.group.rank > 0:
        return worker_loop(ops.group, engine.runner)
    replies = drive.generate(engine, drive.greedy_jobs(PROMPTS, NUM_TOKENS))
    # The bias makes the reply repeat the prompt, so that there are drafts to try.
    engine.runner.overlap = False
    engine.scheduler.add(Job(9, [3] * 9, 6, Sampling({3: 99.0}, temperature=0), max_draft_tokens=5))
    (outputs,) = drive.drain(engine).values()
    assert sum(output.num_drafted for output in outputs) > 1
    replies.append([token for output in outputs for token in output.tokens])
    ops.group.send(Command.STOP)
    return replies, torch.stack([row for rows in engine.runner.seen.values() for row in rows]).cpu()


@torch.inference_mode()
def generate_together():
    num_gpus, rank = torch.cuda.device_count(), int(os.environ["LOCAL_RANK"])
    device = torch.device("cuda", rank % num_gpus) if HAS_GPU else torch.device("cpu")
    # Ranks that share a GPU must use gloo, which a graph cannot hold.
    group = Group.join(device, 300, "gloo" if num_gpus == 1 else None)
    sizes = [0] if num_gpus == 1 else [0, 8]
    results = [generate(CudaBackend(group, torch.float32, size)) for size in sizes]
    group.leave()
    return results
