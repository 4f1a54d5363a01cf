"""Opens a model for sizing. Of one on the Hugging Face Hub, only the headers are fetched."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from llama_serve.config.settings import Settings
from llama_serve.engine.startup import draft, mtp
from llama_serve.engine.startup.adapters import find_adapters
from llama_serve.engine.startup.discover import find_model
from llama_serve.engine.startup.forecast import Candidate
from llama_serve.engine.startup.host_overhead import measure_tokenizer_bytes
from llama_serve.engine.startup.placement import Placement, Ranks, is_quantized, place
from llama_serve.engine.startup.tower import count_tower_weights
from llama_serve.errors import FatalError
from llama_serve.files.hub import Repo, show_headers
from llama_serve.files.layout import has_metas_layout, has_plain_weights
from llama_serve.layers.source import ModelSource, MtpSource
from llama_serve.text.load import read_served_text
from llama_serve.text.tokenizers.base import Tokenizer
from llama_serve.weights.locate import DEFAULT_MODEL, HUB_ID, locate


@dataclass(frozen=True)
class Headers:
    name: str
    placement: Placement
    head: MtpSource | None = None
    tower_weights: int | None = None  # None: only the weights files would tell
    path: Path | None = None  # if it is downloaded
    adapter_folder: str | None = None  # if the name is an adapter's, and `path` is its base's


def open_headers(model: Settings, num_ranks: int) -> Headers:
    """Find where a model runs, whatever GPUs and memory this machine has, and what it brings."""
    device = model.device if ":" in model.device else "cpu"
    model = replace(model, device=device, backend="auto", load="on_demand")
    name, ranks = model.model or model.ckpt_dir, Ranks(num_ranks, num_ranks)
    try:
        files = locate(name, is_offline=True)
    except FatalError:
        name = name or DEFAULT_MODEL
        if model.offline or not (match := HUB_ID.fullmatch(name)) or match[1].endswith(".gguf"):
            raise
        repo, found, shown = Repo(match[1], model.hf_token or None), [], model.alias or name
        quant = None if match[2] == "latest" else match[2]
        show_headers(repo, quant, lambda path: found.append(_open_bare(shown, path, model, ranks)))
        if not found:
            raise FatalError(f"cannot read the headers of {name}; download it first") from None
        return found[0]
    folder, name = files.folder, model.alias or files.name
    if (folder / "config.json").exists() and not (
        has_plain_weights(folder) or has_metas_layout(folder) or any(folder.glob("*/*.safetensors"))
    ):
        return _open_bare(name, folder, model, ranks)
    model = replace(model, offline=True)
    files, placement = find_model(model, ranks)
    head = _find_head(model, files.folder, placement.source)
    tower_weights = count_tower_weights(files, model, placement)
    return Headers(name, placement, head, tower_weights, files.folder, files.adapter_folder)


def make_candidate(model: Settings, headers: Headers, is_on_gpus: bool = False) -> Candidate:
    """Add the draft model's headers to those of a model on the ranks, and its tokenizer's size."""
    assert headers.placement.source
    source, tower_weights = headers.placement.source, headers.tower_weights or 0
    tokenizer_bytes = 0
    if headers.path and not is_on_gpus:
        with suppress(FatalError):  # A plan needs no tokenizer.
            tokenizer_bytes = measure_tokenizer_bytes(headers.path, model, source.config.vocab_size)
    return Candidate(
        model,
        source,
        headers.head,
        _open_draft(model, headers),
        tower_weights,
        tokenizer_bytes,
    )


def _open_bare(name: str, path: Path, model: Settings, ranks: Ranks) -> Headers:
    """`path` is a folder without its weights files, or a GGUF file whose weights are zeros."""
    placement = place(path, model, ranks, path.is_file(), [*find_adapters(model)])
    if not (source := placement.source) or path.is_file():
        return Headers(name, placement, _find_head(model, path, source))
    if is_quantized(path):
        raise FatalError(f"{path} is quantized, so only its weights files tell its size")
    head = MtpSource(source.family, source.config, source.checkpoint)  # as its makers publish it
    return Headers(name, placement, head if mtp.wants_head(model, source) else None)


def _find_head(model: Settings, path: Path, source: ModelSource | None) -> MtpSource | None:
    with suppress(FatalError):  # A start leaves out a damaged head.
        if source and mtp.wants_head(model, source):
            return mtp.find_head(model, path, source)
    return None


def _open_draft(model: Settings, target: Headers) -> ModelSource | None:
    """As `draft.find_draft`. The vocabularies are compared only if both models are downloaded."""
    if not (name := draft.name_draft(model)):
        return None
    with draft.dropping(model):
        own = open_headers(Settings(model=name, hf_token=model.hf_token, offline=model.offline), 1)
        if own.adapter_folder:
            raise FatalError(draft.NO_ADAPTER)
        if not own.placement.source:
            raise FatalError(f"it does not run on the ranks; {draft.SAME_FAMILY}")
        if own.path and (tokenizer := _read_tokenizer(model, target)):
            draft.require_same_vocabulary(own.path, tokenizer)
        return draft.require_only_attention(own.placement.source)
    return None


def _read_tokenizer(model: Settings, headers: Headers) -> Tokenizer | None:
    with suppress(FatalError):  # A plan needs no tokenizer.
        if headers.path:
            return read_served_text(headers.path, model, headers.adapter_folder).tokenizer
    return None
