"""Finds, checks and loads a model's draft model, which only rank 0 holds.

It is checked before the target's weights are read, and read after them, into the memory that the
target's flags do not need. Its KV cache is allocated before the target's is sized.

An unusable --draft_model is an error. An unusable --model_draft (llama-server's -md) is dropped
with a warning, since earlier releases ignored that flag, and their command lines must still start.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from llama_serve.backends.base import AnyBackend
from llama_serve.config.settings import Settings
from llama_serve.engine.request import Request, Row
from llama_serve.engine.speculative.draft_model import DraftModel
from llama_serve.engine.speculative.speculator import MAX_BATCH_SIZES
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.backend import choose_backend
from llama_serve.engine.startup.footprint import Footprint, as_loaded
from llama_serve.engine.startup.memory import Neighbours, Room
from llama_serve.errors import FatalError, NoRoomError, NoTokenizerError, first_line
from llama_serve.files.gguf_names import is_mtp_name
from llama_serve.files.peft_config import is_adapter
from llama_serve.ipc.messages import Job
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ONE_RANK, ModelSource
from llama_serve.models.registry import open_model
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import BLOCK_SIZE, count_blocks
from llama_serve.text.load import read_model_text
from llama_serve.text.tokenizers.base import Tokenizer
from llama_serve.weights.locate import locate

log = logging.getLogger(__name__)

SHARED_VOCABULARY = 0.98  # Releases of one family differ in a few control and padding tokens.
DEFAULT_TOKENS = 32768  # of KV cache, if no flag gives the context
LEAST_TOKENS = 2048
CACHE_SHARE = 1 / 8  # of the memory that the weights and the target's least context leave
SAME_FAMILY = "name a smaller model with the same tokenizer, such as one of the same family"
NO_ADAPTER = "it is a LoRA adapter; name its base model, or a copy with the adapter merged in"
LESS_MEMORY = "name a smaller or quantized draft model, or lower --max_seq_len"


@dataclass(frozen=True)
class ColdDraft:
    """A draft model whose weights are in memory."""

    settings: Settings  # the target's
    model: Decoder
    num_blocks: int
    target_vocab_size: int

    @property
    def cache_bytes(self) -> int:
        return self.num_blocks * sum(self.model.cache.block_bytes())

    def warm_up(self) -> DraftModel | None:
        """Allocate the KV cache, capture graphs and run a first pass, on the main thread."""
        try:
            with memory.must_fit(self.model.ops.group, "warm up", LESS_MEMORY):
                proposer = DraftModel(self.model, self.num_blocks, self.target_vocab_size)
                for tensor in self.model.cache.tensors():
                    tensor.zero_()  # A host counts its memory as free until it is written.
                request = Request(Job(id=0, prompt=[0], max_tokens=1))
                proposer.propose([Row(request)])
                proposer.forget(request)
        except Exception as error:  # The other ranks are warming up, and cannot be told.
            _warn(self.settings, first_line(error))
            self.model.cache.allocate(0)
            return None
        return proposer


def name_draft(settings: Settings) -> str | None:
    """Return the name of the draft model that the flags ask for, if it is of any use."""
    if not (name := settings.draft_model or settings.model_draft):
        return None
    if not settings.draft_tokens:
        _warn(settings, "speculation is off; raise --draft_tokens")
        return None
    return None if is_mtp_name(Path(name)) else name  # mtp.py loads a head's file.


def find_draft(settings: Settings, tokenizer: Tokenizer) -> ModelSource | None:
    """Locate or download the draft model, if any, and check that it can draft for the target."""
    if not (name := name_draft(settings)):
        return None
    with dropping(settings):
        try:
            folder = _locate(name, settings)
        except FatalError as error:
            raise FatalError(f"{error}; {SAME_FAMILY}") from None
        if is_adapter(folder):
            raise FatalError(NO_ADAPTER)
        require_same_vocabulary(folder, tokenizer)  # First, since no architecture would mend that.
        return require_only_attention(open_model(folder))
    return None


def peek_draft(settings: Settings) -> ModelSource | None:
    """As `find_draft`, for an estimate. It reads no tokenizer, and reports no error or warning."""
    name = settings.draft_model or settings.model_draft
    if name and settings.draft_tokens and not is_mtp_name(Path(name)):
        with suppress(Exception):  # `dropping` takes any error too.
            return require_only_attention(open_model(_locate(name, settings)))
    return None


def _locate(name: str, settings: Settings) -> Path:
    return locate(name, token=settings.hf_token or None, is_offline=settings.offline).folder


def require_same_vocabulary(folder: Path, target: Tokenizer) -> None:
    try:
        own = read_model_text(folder).tokenizer
    except FatalError as error:  # --tokenizer_path is the target's, so it is no cure here.
        reason = error.reason if isinstance(error, NoTokenizerError) else error
        raise FatalError(f"{reason}; {SAME_FAMILY}") from None
    num_shared = sum(own.piece(token) == target.piece(token) for token in range(target.size))
    if num_shared < SHARED_VOCABULARY * target.size:
        raise FatalError(
            f"it has another vocabulary, with only {num_shared} of the model's {target.size} "
            f"tokens at the same ids; {SAME_FAMILY}"
        )


def require_only_attention(source: ModelSource) -> ModelSource:
    if source.whole.state_specs:
        raise FatalError(
            "its recurrent layers cannot take back a rejected token; name a model that has "
            "only attention layers, or none, to let the target's own MTP head draft"
        )
    return source


def read_draft(
    settings: Settings,
    source: ModelSource,
    target: ModelSource,
    target_ops: AnyBackend,
    neighbours: Neighbours,
) -> ColdDraft | None:
    """Load a draft model whole on this rank's device, once the target's weights are in memory."""
    group = Group(target_ops.device, num_local_ranks=target_ops.group.num_local_ranks)
    # A pass has up to two rows for each request: the last accepted guess, and the target's token.
    own = replace(settings, max_batch_size=2 * MAX_BATCH_SIZES[group.device.type], draft_tokens=0)
    is_gpu = group.device.type == "cuda"
    with dropping(settings):
        source = as_loaded(settings, source, group.device)
        ops = choose_backend(own, group, source)
        weights = source.count_weight_bytes(source.whole, ops.dtype, ops.quantized_input_unit)
        room = memory.read_room(settings, group, neighbours).most - weights
        room -= memory.GPU_ACTIVATION_BYTES if is_gpu else 0
        if target_ops.group.has_shard:
            shard, unit = target_ops.group.shard, target_ops.quantized_input_unit
            part = Footprint.of(settings, target, shard, target_ops.dtype, unit, is_gpu)
            room -= count_target_bytes(settings, part, is_gpu)
        if room < 0:
            raise NoRoomError(f"{group.device} is {-room / 2**30:.2f} GiB short; {LESS_MEMORY}")
        with memory.must_fit(group, "load its weights", LESS_MEMORY):
            model = Decoder(source, ops)
        if not (num_blocks := size_cache(settings, source, room, sum(model.cache.block_bytes()))):
            raise NoRoomError(f"{group.device} has no room for its KV cache; {LESS_MEMORY}")
        name = settings.draft_model or settings.model_draft
        log.info("%s drafts, with a KV cache of %d tokens", name, num_blocks * BLOCK_SIZE)
        return ColdDraft(settings, model, num_blocks, target.config.vocab_size)
    return None


def size_cache(settings: Settings, source: ModelSource, room: int, block_bytes: int) -> int:
    """Return the draft model's KV blocks, or 0 if they would be too few to be of use.

    `room` is what all weights and `count_target_bytes` leave on rank 0.
    """
    wanted = count_blocks(min(settings.max_seq_len or DEFAULT_TOKENS, source.trained_seq_len))
    num_blocks = min(wanted, int(CACHE_SHARE * room) // block_bytes)
    return num_blocks if num_blocks >= min(wanted, count_blocks(LEAST_TOKENS)) else 0


def count_target_bytes(settings: Settings, target: Footprint, is_gpu: bool) -> int:
    """Return the least memory that must stay free on a rank for its part of the target's caches."""
    num_tokens = settings.kv_cache_tokens or settings.max_seq_len or LEAST_TOKENS
    size = sum(target.count_context_bytes(settings, num_tokens))
    return size if is_gpu else int(size / (settings.memory_fraction or memory.HOST_MEMORY_FRACTION))


def keep_experts(settings: Settings) -> Settings:
    """Return the settings for sizing a draft model or a head, whose experts stay on the GPU."""
    return replace(settings, cpu_moe=False, n_cpu_moe=0)


def estimate_draft_bytes(
    settings: Settings, source: ModelSource, target: ModelSource, rooms: Sequence[Room]
) -> int:
    """Return what a draft model will take of the first GPU, before the target has its shares."""
    own = Footprint.estimate(keep_experts(settings), source, ONE_RANK, is_gpu=True)
    weights = own.fixed + Footprint.estimate(settings, target, ONE_RANK, is_gpu=True).fixed
    spare = (sum(room.most for room in rooms) - weights) // len(rooms)
    block_bytes = sum(own.cost.block_bytes)
    return own.fixed + block_bytes * size_cache(settings, source, spare, block_bytes)


def estimate_least_room(settings: Settings, source: ModelSource, is_gpu: bool) -> int:
    """Return what rank 0 must have beside the target, for `size_cache` to accept a draft model."""
    own = Footprint.estimate(keep_experts(settings), as_loaded(settings, source), ONE_RANK, is_gpu)
    num_tokens = min(settings.max_seq_len or LEAST_TOKENS, source.trained_seq_len, LEAST_TOKENS)
    return own.fixed + int(count_blocks(num_tokens) * sum(own.cost.block_bytes) / CACHE_SHARE)


@contextmanager
def dropping(settings: Settings) -> Iterator[None]:
    """Name --draft_model in an error. For --model_draft, log any error instead, and go on."""
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, FatalError) else first_line(error)
        if not settings.draft_model:
            _warn(settings, reason)
        elif isinstance(error, NoRoomError):
            raise NoRoomError(f"--draft_model {settings.draft_model}: {reason}") from None
        else:
            raise FatalError(f"--draft_model {settings.draft_model}: {reason}") from None


def _warn(settings: Settings, reason: str) -> None:
    name = settings.draft_model or settings.model_draft
    log.warning("WARNING: ignoring the draft model %s: %s", name, reason)
