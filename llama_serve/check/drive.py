"""Runs part of a model, or a whole one through the real engine, with no server around it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.transfer import Upload
from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.engine import Engine
from llama_serve.engine.long_rope import make_scheduler
from llama_serve.engine.model_state import ModelState
from llama_serve.engine.runner import Runner
from llama_serve.errors import FatalError
from llama_serve.ipc.messages import Job, Sampling
from llama_serve.layers.decoder import Decoder
from llama_serve.parallel.step import Step

Forward = Callable[[Any], Tensor]  # from a back end's Batch to activations
Prompts = Sequence[list[int]]


def capture(ops: AnyBackend, forward: Forward, max_tokens: int) -> Callable[[Step], Tensor]:
    replay = ops.capture(forward, max_tokens)

    def run(step: Step) -> Tensor:
        upload = Upload()
        token_ids, layout = upload.add(step.token_ids), upload.add(ops.lay_out(step))
        upload.send(ops.device)
        return replay(step, upload[token_ids], upload[layout])[: len(step.token_ids)]

    return run


def make_engine(model: Decoder, num_blocks: int, step_tokens: int, num_streams: int) -> Engine:
    scheduler = make_scheduler(model, num_blocks, num_streams)
    return Engine(
        ModelState(Runner(model, num_blocks, step_tokens), scheduler, TokenBudget(step_tokens))
    )


def generate(engine: Engine, prompts: Prompts, num_tokens: int) -> list[list[int]]:
    """Greedy replies, with neither a prefix cache nor drafts to shorten the work."""
    for index, prompt in enumerate(prompts):
        job = Job(index, prompt, num_tokens, Sampling(temperature=0), cache_prompt=False)
        engine.add(job)
    replies: list[list[int]] = [[] for _ in prompts]
    while engine.is_busy:
        for output in engine.step():
            if output.error:
                raise FatalError(output.error)
            replies[output.id] += output.tokens
    return replies
