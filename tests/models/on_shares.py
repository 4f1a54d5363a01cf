"""Run on every rank: models with unequal shares, and the choice of shares on fake GPUs."""

from dataclasses import replace

import torch

from llama_serve.config.settings import Settings
from llama_serve.engine.startup import memory, shares
from llama_serve.layers.adapt import adapt
from llama_serve.layers.decoder import Decoder
from llama_serve.models.registry import open_model
from tests.models.on_ranks import PROMPTS, SITUATIONS, run_situation
from tests.support import drive


@torch.inference_mode()
def generate(written, cases, shares=()):
    """Return each case's replies, and the number of weights that each rank held."""
    results = {}
    with drive.join_group("cpu") as group:
        for name, backend in cases:
            path, adapters = written[name]
            ops = drive.make_backend(backend, torch.float32, replace(group, shares=shares))
            model = Decoder(adapt(open_model(path), adapters), ops)
            situation = replace(SITUATIONS["chunked and overlapped"], num_rounds=1, prompts=(0, 2))
            outcome = run_situation(model, situation, [[]] * len(PROMPTS))
            held = group.all_gather_int(model.manifest.num_layer_weights)
            results[name, backend] = outcome and outcome.replies, held
    return results


def agree_on_shares(path, card_bytes):
    """Return each share in tenths of a percent, as each rank has it."""
    with drive.join_group("cpu") as world:
        memory.read_gpu_memory = lambda _: memory.GpuMemory.when_idle(card_bytes[world.rank])
        own = shares.agree_on_shares("model", Settings(), open_model(path), world)
        return [world.all_gather_int(round(10 * share)) for share in own]


def agree_on_cpu_shares(path, rank_bytes, cases):
    """Return the shares for each case of ranks on a machine, --tensor_split and --max_seq_len."""
    chosen, source = [], open_model(path)
    memory.count_equal_part = lambda _: rank_bytes
    with drive.join_group("cpu") as world:
        for num_local_ranks, split, context in cases:
            settings = Settings(tensor_split=split, max_seq_len=context)
            group = replace(world, num_local_ranks=num_local_ranks)
            chosen.append(shares.agree_on_shares("model", settings, source, group))
    return chosen
