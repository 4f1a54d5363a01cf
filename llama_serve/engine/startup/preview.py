"""Judges a model on the Hugging Face Hub by its small files, before its weights are downloaded."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from llama_serve.config.settings import Settings
from llama_serve.engine.startup.adapters import Adapters
from llama_serve.engine.startup.placement import Ranks, place
from llama_serve.errors import FatalError, first_line
from llama_serve.files.gguf_encoder import read_encoder
from llama_serve.files.gguf_header import read_header
from llama_serve.files.json import read_json
from llama_serve.files.layout import find_tokenizer
from llama_serve.files.model_kind import read_model_type, read_modules
from llama_serve.quant.codecs.choose import find_missing_scale
from llama_serve.text.load import read_served_text
from llama_serve.text.tokenizers.gguf_encoder import read_encoder_vocabulary
from llama_serve.weights.schemes import READERS, find_quantization_config, name_method

log = logging.getLogger(__name__)


class _Index(Struct):
    weight_map: dict[str, str] = {}


def preview(path: Path, settings: Settings, ranks: Ranks, adapters: Adapters = ()) -> None:
    """Raise FatalError if the model cannot start, and log it if the ranks will not run it.

    `path` is a folder without its weights files, or a GGUF file whose weights are zeros.
    """
    placement = place(path, settings, ranks, path.is_file(), adapters)
    if placement.source:
        _require_scales(path)
        if settings.chat_template_file:  # It may be a pipe, which can be read only once.
            settings = replace(settings, chat_template="transcript", chat_template_file=None)
        read_served_text(path, settings)
        return
    if path.is_file():  # An embedding or rerank model, whose tensors `place` has judged.
        header = read_header(path)
        vocab_size = read_encoder(path, header, placement.kind).config["vocab_size"]
        read_encoder_vocabulary(path, header.metadata, vocab_size, settings.tokenizer_path)
        return
    model_type = read_model_type(path)
    if model_type and not read_modules(path):  # A module may have a config of its own.
        _require_known_to_transformers(path, model_type)
    if placement.kind == "causal":
        _require_readable_tekken(path, settings)
        name = settings.alias or settings.model or settings.ckpt_dir
        reason = placement.reason.replace(f"{path}: ", "") or f"no family computes {model_type!r}"
        log.warning("%s will run through transformers, unsplit: %s", name, reason)


def _require_scales(path: Path) -> None:
    """A sharded model's index has the names of all its tensors."""
    index = read_json(path / "model.safetensors.index.json", _Index, _Index())
    if missing := find_missing_scale(index.weight_map):
        raise FatalError(f"{path} lacks the tensor {missing}")


def _require_known_to_transformers(folder: Path, model_type: str) -> None:
    import transformers  # Slow to import, and the ranks do not need it.

    if model_type not in transformers.CONFIG_MAPPING:
        raise FatalError(
            f"{folder}: neither the ranks nor transformers {transformers.__version__} can run the "
            f"architecture {model_type!r}, and a model's own code is never run"
        )
    config = read_json(folder / "config.json", dict[str, Any])
    found = find_quantization_config(folder, config)
    if isinstance(found, dict) and (method := name_method(found)) not in (*READERS, "none"):
        from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

        if not any(known.startswith(method) for known in AUTO_QUANTIZER_MAPPING):
            raise FatalError(
                f"{folder}: neither the ranks nor transformers {transformers.__version__} can load "
                f"the quant_method {method!r}"
            )
    if quantization := config.get("quantization_config"):
        _require_quantizers_packages(folder, quantization)


def _require_quantizers_packages(folder: Path, quantization: dict[str, Any]) -> None:
    """transformers reads most quantized weights through a package that it does not install."""
    from transformers.quantizers.auto import AutoHfQuantizer

    missing = None
    with suppress(Exception):  # Any other complaint may depend on the weights or the device.
        try:
            quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=True)
            quantizer.validate_environment(device_map=None, weights_only=True)
        except ImportError as error:
            missing = first_line(error)
    if missing:
        raise FatalError(f"the ranks cannot run {folder}, and nor can transformers: {missing}")


def _require_readable_tekken(folder: Path, settings: Settings) -> None:
    """Mistral's tekken.json is among the small files, unlike other tokenizers that we lack."""
    has_another = settings.tokenizer_path or find_tokenizer(folder, read_model_type(folder))
    if has_another or not (folder / "tekken.json").is_file():
        return
    from transformers import AutoTokenizer

    try:
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # Each tokenizer has failures of its own.
        raise FatalError(
            f"{folder} has only a tekken.json, which transformers cannot read: "
            f"{first_line(error)}; name a tokenizer.json with --tokenizer_path"
        ) from None
