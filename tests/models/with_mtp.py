"""Run on every rank: serves prompts with a model's MTP head, and returns what the head computed."""

from dataclasses import dataclass, field, replace
from unittest.mock import patch

import torch

from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.loop import worker_loop
from llama_serve.engine.model_state import make_scheduler
from llama_serve.engine.request import Row
from llama_serve.engine.speculative.mtp import MtpProposer, MtpRunner
from llama_serve.engine.speculative.speculator import Speculator
from llama_serve.ipc.messages import Job
from llama_serve.layers.decoder import Decoder
from llama_serve.models.registry import open_model, open_mtp
from llama_serve.parallel.step import Command
from tests.support import drive


@dataclass(frozen=True)
class Task:
    """The prompts arrive together, and then again when the prefix cache is warm."""

    path: object
    prompts: list
    num_tokens: int
    backend: str = "cpu"
    texts: list | None = None  # If given, drafts are forced: parts of these, and wrong tokens.
    num_blocks: int = 32
    token_budget: int = 128
    overlaps: bool = False  # as on a GPU
    sampling: object = drive.GREEDY
    images: tuple = ()  # HeldImages, in every prompt
    shares: tuple = ()


@dataclass
class Outcome:
    outputs: list = field(default_factory=list)  # for each job
    logits: list = field(default_factory=list)  # (tokens, how many are drafted, the head's logits)
    num_preemptions: int = 0

    @property
    def replies(self):
        return [[token for output in own for token in output.tokens] for own in self.outputs]


class SpyRunner(MtpRunner):
    def draft_logits(self, step, upload):
        logits = super().draft_logits(step, upload)
        self.latest = logits.to("cpu", copy=True)
        return logits


class ForcedDrafts(Speculator):
    """Takes the head through drafts of up to three tokens, of which none to all are right."""

    num_steps = 0

    def __init__(self, cache, runner, texts, outcome):
        self.proposer = MtpProposer(runner)
        super().__init__(cache, "cpu", self.proposer)
        self.runner, self.texts, self.outcome = runner, texts, outcome

    def _fill(self, plan):
        self.num_steps += 1
        plan.awaits_tokens = self.num_steps % 3 == 1  # Other steps may overlap the next.
        drafts, seen = [d for d in plan.drafts if not d.request.num_in_flight], {}
        if not plan.awaits_tokens:
            drafts = drafts[:1]  # The others go on while its draft is in flight.
        for count in range(3):
            if not (drafts := [draft for draft in drafts if count < draft.limit]):
                break
            guesses = self.proposer.propose([Row(d.request, d.tokens.copy()) for d in drafts])
            drafts = [draft for draft, guess in zip(drafts, guesses, strict=True) if guess]
            for draft, logits in zip(drafts, self.runner.latest, strict=False):
                known, text = (
                    draft.request.tokens,
                    self.texts[draft.request.job.id % len(self.texts)],
                )
                earlier = seen[draft][2] if count else []
                seen[draft] = (*known, *draft.tokens), count, [*earlier, logits]
                is_right = count < (len(known) + 1) * 7 % 5
                draft.tokens.append(text[len(known) + count] if is_right else 5)
        self.outcome.logits += seen.values()


def load(path, backend, group=drive.ALONE):
    source = open_model(path)
    model = Decoder(source, drive.make_backend(backend, torch.float32, group))
    model.load_mtp(open_mtp(path, source))
    return model


def serve(task, group):
    model, outcome = load(task.path, task.backend, group), Outcome()
    runner = SpyRunner(model, task.num_blocks, task.token_budget)
    runner.is_done = lambda: not task.overlaps
    if group.rank > 0:
        return worker_loop(group, runner)
    scheduler = make_scheduler(model, task.num_blocks, 8, MtpProposer(runner))
    if task.texts:
        scheduler.speculator = ForcedDrafts(scheduler.cache, runner, task.texts, outcome)
    engine = drive.OneModel(runner, scheduler, TokenBudget(task.token_budget))
    for _ in range(2):
        for id, prompt in enumerate(task.prompts, len(outcome.outputs)):
            options = {"max_draft_tokens": 8, "images": [*task.images]}
            engine.add(Job(id, prompt, task.num_tokens, task.sampling, **options))
        outcome.outputs += drive.drain(engine).values()
    group.send(Command.STOP)
    outcome.num_preemptions = scheduler.num_preemptions
    return outcome


@torch.inference_mode()
@patch("llama_serve.engine.speculative.plan.MAX_IDLED_SHARE", 1)  # Even small batches overlap.
def run_tasks(tasks):
    with drive.join_group(tasks[0].backend) as group:
        return [serve(task, replace(group, shares=task.shares)) for task in tasks]
