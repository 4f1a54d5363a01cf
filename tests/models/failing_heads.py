"""Run on every rank: warms up a model whose MTP head fails in several ways, and gets a reply."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch

from llama_serve.config.settings import Settings
from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.loop import worker_loop
from llama_serve.engine.model_state import make_scheduler
from llama_serve.engine.speculative import mtp
from llama_serve.engine.startup import warmup
from llama_serve.engine.subset import AbsentDecoder
from llama_serve.errors import GraphMismatchError
from llama_serve.layers.decoder import Decoder
from llama_serve.models.registry import open_model
from llama_serve.parallel.step import Command
from llama_serve.parallel.subsets import take_ranks
from tests.models import with_mtp
from tests.support import drive

# By message: what raises it, its type, and on which ranks.
FAULTS = {
    "capture": (mtp._Passes, "__init__", RuntimeError, {0, 1}),
    "one rank's capture": (mtp._Passes, "__init__", RuntimeError, {1}),
    "a wrong graph": (mtp._Passes, "__init__", GraphMismatchError, {0, 1}),
    "step": (Decoder, "forward_mtp", ValueError, {0, 1}),
    "drafting step": (Decoder, "mtp_logits", RuntimeError, {0, 1}),
}


def fail(message, group):
    owner, name, kind, ranks = FAULTS[message]
    if group.world_size > 1 and group.world_rank not in ranks:
        return nullcontext()
    return patch.object(owner, name, side_effect=kind(message))


def warm_up_and_serve(path, group):
    if group.has_shard:
        model = with_mtp.load(path, "reference", group)
    else:
        model = AbsentDecoder(open_model(path), drive.make_backend("reference", group=group))
    settings = Settings(max_seq_len=64, kv_cache_tokens=64, max_batch_size=1)
    with patch.object(warmup.log, "warning") as warn:
        ((runner, limits),) = warmup.warm_up([(settings, model)])
    heads = group.world.all_gather_int(bool(model.mtp))
    if group.world_rank:
        return worker_loop(group, runner)
    engine = drive.OneModel(runner, make_scheduler(model, limits.all_pools, 1), TokenBudget(32))
    (reply,) = drive.generate(engine, drive.greedy_jobs([range(3, 9)], 4))
    group.send(Command.STOP)
    warnings = [call.args[0] % call.args[1:] for call in warn.call_args_list]
    return SimpleNamespace(heads=heads, warnings=warnings, reply=reply)


@torch.inference_mode()
def warm_up_with_faults(arguments):
    """Return the outcome without a fault, and with each."""
    path, shares = arguments
    with drive.join_group("reference") as world:
        group = take_ranks(world, [rank for rank, share in enumerate(shares) if share], 60)
        group = replace(group, shares=tuple(filter(None, shares)))
        outcomes = [warm_up_and_serve(path, group)]
        for message in FAULTS:
            with fail(message, world):
                outcomes.append(warm_up_and_serve(path, group))
        return outcomes
