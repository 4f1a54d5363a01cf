"""The two halves of loading a decoder on one rank: reading its weights, and warming it up.

The first uses only the ranks' agreements, so it may run in a thread while other models step. The
second runs steps. At the start, all models go through each half together, and so share the memory.
"""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import torch

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.config.settings import Settings
from llama_serve.engine.runner import Runner
from llama_serve.engine.sampling.grammar import GrammarCompiler
from llama_serve.engine.speculative.mtp import MtpProposer, MtpRunner
from llama_serve.engine.speculative.proposer import Proposer
from llama_serve.engine.startup import host_advice, memory, warmup
from llama_serve.engine.startup.backend import choose_backend, count_gpus
from llama_serve.engine.startup.cache_shares import CacheRequest
from llama_serve.engine.startup.capacity import Capacity
from llama_serve.engine.startup.discover import FoundModel, prefix_errors
from llama_serve.engine.startup.draft import ColdDraft, find_draft, read_draft
from llama_serve.engine.startup.fit import announce_weights
from llama_serve.engine.startup.footprint import as_loaded, read_cost
from llama_serve.engine.startup.host_experts import count_host_layers
from llama_serve.engine.startup.link_report import report_links
from llama_serve.engine.startup.memory import Neighbours
from llama_serve.engine.startup.shares import agree_on_shares
from llama_serve.engine.startup.slices import gather_slices
from llama_serve.engine.subset import AbsentDecoder
from llama_serve.errors import FatalError
from llama_serve.ipc.messages import Ready
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.logs import progress
from llama_serve.parallel import deadlines
from llama_serve.parallel.agreement import all_or_none
from llama_serve.parallel.deadlines import GPU_HINT, STALL_HINT, startup_deadline
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import BLOCK_SIZE
from llama_serve.parallel.subsets import take_ranks
from llama_serve.parallel.watchdog import Watchdog
from llama_serve.text.load import read_served_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ColdModel:
    """A decoder whose weights are in memory."""

    name: str
    settings: Settings
    model: Decoder
    weight_bytes: int  # on this rank
    quantization: str | None
    compiler: GrammarCompiler | None  # on rank 0
    advice: str  # for an error about a lack of memory
    num_threads: int | None  # for torch; None on a rank outside the model
    draft: ColdDraft | None = None  # on rank 0
    head_bytes: int = 0  # the MTP head's part of `weight_bytes`; the warm-up may drop the head

    @property
    def least_cache_bytes(self) -> int:
        """What its warm-up has yet to allocate on this rank, at the least."""
        model, cost = self.model, read_cost(self.model.cache)
        own = CacheRequest.of(self.settings, model.trained_seq_len, cost, model.ops.group)
        return own.min_bytes + (self.draft.cache_bytes if self.draft else 0)


@dataclass(frozen=True)
class LoadedModel:
    """A decoder that is ready for steps."""

    runner: Runner
    limits: Capacity
    ready: Ready
    compiler: GrammarCompiler | None
    num_threads: int | None
    proposer: Proposer | None = None  # on rank 0


def read_together(
    found: Sequence[FoundModel], world: Group, watchdog: Watchdog, neighbours: Neighbours
) -> list[ColdModel]:
    """Read the models of the start. Every rank must call this.

    Those with a --tensor_split go first, so that the others' shares follow what they leave.
    """
    # Rank 0's flags decide the shares, so they must decide the order too.
    is_free = [world.all_gather_int(each.settings.tensor_split is None)[0] for each in found]
    cold: dict[int, ColdModel] = {}
    for index in sorted(range(len(found)), key=is_free.__getitem__):
        earlier = [*cold.values()]
        cold[index] = read_weights(found[index], world, watchdog, neighbours, earlier=earlier)
    return [cold[index] for index in range(len(found))]


def read_weights(
    found: FoundModel,
    world: Group,
    watchdog: Watchdog,
    neighbours: Neighbours,
    least_tokens: int = 0,
    earlier: Sequence[ColdModel] = (),  # which will warm up together with this one
) -> ColdModel:
    """Choose a model's ranks, and load this rank's shard, if any. Every rank must call this."""
    settings, source, compiler, draft_source = found.settings, found.source, None, None
    world = world if count_gpus(settings) else world.on_host()
    source = as_loaded(settings, source, world.device)
    promised = sum(m.least_cache_bytes for m in earlier if m.model.ops.device == world.device)
    with prefix_errors(settings):
        if count_gpus(settings) and world.device.type != "cuda":
            raise FatalError('the ranks started without GPUs; restart them, or set device = "cpu"')
        if world.world_rank == 0:
            log.info("loading %s", found.name)
            text = read_served_text(found.folder, settings, found.adapter_folder)
            compiler = GrammarCompiler(text, source.config.vocab_size)
            draft_source = find_draft(settings, text.tokenizer)
        shares = agree_on_shares(found.name, settings, source, world, draft_source, promised)
        ranks = [rank for rank, share in enumerate(shares) if share]
        group = take_ranks(world, ranks, settings.startup_timeout)
        group = replace(group, shares=tuple(filter(None, shares)))
    with all_or_none(group), prefix_errors(settings):
        if group.has_shard:
            ops = _start_backend(settings, group, source, watchdog)
            model, weight_bytes, advice = _read_shard(
                settings, source, ops, neighbours, least_tokens
            )
        else:
            model, weight_bytes, advice = _stand_outside(settings, group, source, watchdog), 0, ""
    world.barrier()  # No rank may measure free memory for a model before the previous one is in.
    draft = None
    if draft_source:
        with prefix_errors(settings):
            draft = read_draft(settings, draft_source, source, model.ops, neighbours)
    world.barrier()
    quantization = source.checkpoint.quantization
    num_threads = torch.get_num_threads() if group.has_shard else None
    return ColdModel(
        found.name,
        settings,
        model,
        weight_bytes,
        quantization,
        compiler,
        advice,
        num_threads,
        draft,
    )


def _start_backend(
    settings: Settings, group: Group, source: ModelSource, watchdog: Watchdog
) -> AnyBackend:
    is_on_gpus = group.device.type == "cuda"
    if settings.backend == "cuda" or (is_on_gpus and settings.backend == "auto"):
        deadlines.extend_deadline_on_compile(watchdog)
        if group.world_rank == 0:
            log.info("self-testing the GPU's kernels; the first compilation may take minutes")
    deadline = startup_deadline("self-test the GPU's kernels", settings, watchdog, GPU_HINT)
    # The watchdog keeps one deadline, which belongs to the steps once they have begun.
    with deadline if is_on_gpus and not watchdog.is_serving else nullcontext():
        ops = choose_backend(settings, group, source)
    torch.cuda.empty_cache()  # Release the self-test's memory before measuring what is free.
    return ops


def _read_shard(
    settings: Settings,
    source: ModelSource,
    ops: AnyBackend,
    neighbours: Neighbours,
    least_tokens: int,
) -> tuple[Decoder, int, str]:
    """Return this rank's decoder, its weights' bytes, and the advice for a lack of memory."""
    group, advice = ops.group, host_advice.advise(settings, source, ops)
    is_first = group.world_rank == group.ranks[0]
    show_layers = partial(progress, what="reading weights")
    with host_advice.advising(advice):
        least_tokens = min(least_tokens, source.trained_seq_len)
        weight_bytes = announce_weights(settings, source, ops, neighbours, least_tokens)
        with memory.must_fit(group, "load its weights"):
            num_host_layers = count_host_layers(settings, source)
            model = Decoder(source, ops, show_layers if is_first else iter, num_host_layers)
    return model, weight_bytes, advice


def _stand_outside(
    settings: Settings, group: Group, source: ModelSource, watchdog: Watchdog
) -> Decoder:
    """Return the decoder of a rank outside a model. Only rank 0 needs kernels for it, to sample."""
    if group.world_rank == 0:
        return AbsentDecoder(source, _start_backend(settings, group, source, watchdog))
    return AbsentDecoder(source, ReferenceBackend(group, torch.float32))


def warm_up(
    models: Sequence[ColdModel], settings: Settings, watchdog: Watchdog, neighbours: Neighbours
) -> list[LoadedModel]:
    """Give the models their KV caches, and run their first steps. Every rank must call this."""
    hint = GPU_HINT if any(cold.model.ops.name == "cuda" for cold in models) else STALL_HINT
    with startup_deadline("warm up", settings, watchdog, hint):
        drafts = [cold.draft.warm_up() if cold.draft else None for cold in models]
        with host_advice.advising("; ".join(cold.advice for cold in models if cold.advice)):
            pairs = [(cold.settings, cold.model) for cold in models]
            warm = warmup.warm_up(pairs, watchdog, neighbours)
        proposers = [
            MtpProposer(runner) if isinstance(runner, MtpRunner) else draft
            for (runner, _), draft in zip(warm, drafts, strict=True)
        ]
        for cold, (runner, _) in zip(models, warm, strict=True):
            report_links(cold.name, runner)
        return [
            LoadedModel(
                runner, limits, _describe(cold, limits), cold.compiler, cold.num_threads, proposer
            )
            for cold, (runner, limits), proposer in zip(models, warm, proposers, strict=True)
        ]


def _describe(cold: ColdModel, limits: Capacity) -> Ready:
    """Return a model's Ready message for the API server. Every rank must call this."""
    model, group = cold.model, cold.model.ops.group
    if limits.max_seq_len > model.trained_seq_len and group.world_rank == 0:
        log.warning("--max_seq_len is beyond the %d tokens of %s", model.trained_seq_len, cold.name)
    own = msgspec.msgpack.encode(_describe_shards(cold, limits)) if group.has_shard else b""
    return msgspec.msgpack.decode(group.world.share(own), type=Ready)


def _describe_shards(cold: ColdModel, limits: Capacity) -> Ready:
    model, ops = cold.model, cold.model.ops
    weight_bytes = cold.weight_bytes - (0 if model.mtp else cold.head_bytes)
    return Ready(
        backend=ops.name,
        dtype=str(ops.dtype).removeprefix("torch."),
        num_ranks=len(ops.group.ranks),
        vocab_size=model.config.vocab_size,
        max_seq_len=limits.max_seq_len,
        trained_seq_len=model.trained_seq_len,
        max_batch_size=limits.max_batch_size,
        kv_cache_tokens=limits.num_blocks * BLOCK_SIZE,
        quantization=cold.quantization,
        num_stages=ops.group.num_stages,
        slices=gather_slices(model, weight_bytes, limits.all_pools),
        num_state_slots=limits.num_state_slots,
        kv_dtype="int8" if ops.kv_dtype == torch.int8 else None,
        is_on_all_ranks=len(ops.group.ranks) == ops.group.world_size,
    )
