"""Finds the memory to plan for, and prints each model's forecast."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from llama_serve.config.settings import Settings
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.backend import count_gpus
from llama_serve.engine.startup.forecast import Candidate, Forecast, Machine, forecast, list_cures
from llama_serve.engine.startup.memory import GpuMemory, spell_size
from llama_serve.engine.startup.tower import is_published_with_tower
from llama_serve.errors import FatalError
from llama_serve.host import available_memory_bytes
from llama_serve.logs import count, escape
from llama_serve.parallel.sharding import count_stage_ranks
from llama_serve.parallel.step import BLOCK_SIZE
from llama_serve.plan.headers import make_candidate, open_headers

BYTES_PER_CARD_GB = int(0.98 * 2**30)  # The driver keeps the rest of what a card is sold as.
HEADINGS = (
    "rank",
    "share",
    "layers",
    "weights",
    "KV cache",
    "state",
    "host experts",
    "working",
    "total",
)


def print_plan(settings: Settings, cards: Sequence[float]) -> bool:
    """Print the plan for GPUs of these sizes, or else for this machine. Return whether all fits."""
    if not settings.local_models:
        print("no model would run on this machine, so there is nothing to plan")
        return True
    gpus = [GpuMemory.when_idle(int(size * BYTES_PER_CARD_GB)) for size in cards]
    if not cards and any(_is_on_gpus(model, cards) for model in settings.local_models):
        devices = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
        gpus = [*filter(None, map(memory.read_gpu_memory, devices))]
    num_ranks = settings.ranks or len(gpus) or settings.pipeline
    count_stage_ranks(num_ranks, settings.pipeline)
    if 0 < len(gpus) < num_ranks:
        raise FatalError(f"--ranks {num_ranks} is more than the {count(len(gpus), 'GPU')}")
    on_host = Machine(num_ranks, available_memory_bytes())
    on_gpus = Machine(num_ranks, on_host.host_bytes, gpus[:num_ranks])

    # The models of the start share each kind of device. One that loads later is planned alone.
    batches: dict[tuple[bool, int], list[tuple[str, Candidate]]] = defaultdict(list)
    for number, model in enumerate(settings.local_models, 1):
        headers = open_headers(model, num_ranks)
        name, placement = headers.name, headers.placement
        if placement.source:
            is_on_gpus = _is_on_gpus(model, cards)
            key = is_on_gpus, 0 if model.loads_with_ranks else number
            batches[key].append((name, make_candidate(model, headers, is_on_gpus)))
            may_have_tower = is_published_with_tower(placement.source) and not model.no_mmproj
            if may_have_tower and headers.tower_weights is None:
                print(escape(f"download {name} to count any vision tower of it"), end="\n\n")
        else:
            why = f" ({placement.reason})" if placement.reason else ""
            print(escape(f"{name} runs through transformers{why}, and is not counted"), end="\n\n")
    fitting = [
        _print_batch(batch, on_gpus if is_on_gpus else on_host, settings.has_later_models)
        for (is_on_gpus, _), batch in batches.items()
    ]
    return all(fitting)


def _is_on_gpus(model: Settings, cards: Sequence[float]) -> bool:
    if ":" in model.device or "cpu" in (model.device, model.backend):
        return False
    return bool(cards) or count_gpus(model) > 0


def _print_batch(batch: Sequence[tuple[str, Candidate]], machine: Machine, may_come: bool) -> bool:
    models = [model for _, model in batch]
    forecasts = forecast(models, machine, may_come)
    for (name, model), each in zip(batch, forecasts, strict=True):
        device = "GPUs" if machine.gpus else "the CPU"
        alone = "" if model.settings.loads_with_ranks else ", when it is loaded alone"
        print(escape(f"{name} on {device}{alone}"), *_describe(each), sep="\n  ", end="\n\n")
    if all(each.capacity for each in forecasts):
        return True
    more = "more or larger GPUs" if machine.gpus else "more memory or more machines"
    if models[0].settings.memory_fraction:
        more = f"a higher --memory_fraction, or {more}"
    cures = [*list_cures(models, machine, may_come), f"smaller weights, or {more}"]
    print("To make it fit, use one of these:", *cures, sep="\n  ", end="\n\n")
    return False


def _describe(sized: Forecast) -> Iterator[str]:
    yield from filter(None, (sized.choice.warning, sized.choice.note, *sized.notes))
    rows = [HEADINGS, *(_make_row(sized, rank) for rank in sized.parts)]
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    for row in zip(*columns, strict=True):
        widths = (max(map(len, column)) for column in columns)
        yield "  ".join(map(str.rjust, row, widths))
    if not (limits := sized.capacity):
        yield f"does not fit: {sized.problem}"
        return
    slots = f", {count(limits.num_state_slots, 'state slot')}" if limits.num_state_slots else ""
    yield (
        f"context {limits.max_seq_len}, {count(limits.max_batch_size, 'request')} at once, "
        f"KV cache of {limits.num_blocks * BLOCK_SIZE} tokens{slots}"
    )


def _make_row(sized: Forecast, rank: int) -> tuple[str, ...]:
    """Return the cells under HEADINGS. One for no bytes is empty."""
    part, shares = sized.parts[rank], sized.choice.shares
    kv, state = sized.count_kv_bytes(rank), sized.count_state_bytes(rank)
    working, layers = sized.working_bytes.get(rank, 0), part.manifest.layers
    sizes = part.weights, kv, state, part.host_experts, working, sized.count_total_bytes(rank)
    return (
        str(rank),
        f"{shares[rank] / sum(shares):.1%}",
        f"{layers[0]}-{layers[-1]}",
        *(spell_size(size) if size else "" for size in sizes),
    )
