"""Runs a model through the real engine, with no server around it."""

from collections.abc import Sequence

from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.engine import Engine
from llama_serve.engine.model_state import ModelState, make_scheduler
from llama_serve.engine.pipeline import make_runner
from llama_serve.errors import FatalError
from llama_serve.ipc.messages import Job, Sampling
from llama_serve.layers.decoder import Decoder

Prompts = Sequence[list[int]]


def make_engine(
    model: Decoder, num_blocks: int | Sequence[int], step_tokens: int, num_streams: int
) -> Engine:
    scheduler = make_scheduler(model, num_blocks, num_streams)
    return Engine(
        ModelState(make_runner(model, num_blocks, step_tokens), scheduler, TokenBudget(step_tokens))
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
