"""Reads a model's tokenizer, chat template, end tokens and sampling defaults from its files."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import Struct

from llama_serve.config.settings import Fraction, RepeatPenalty, Settings, Temperature, TopK
from llama_serve.errors import FatalError, NoTokenizerError, first_line
from llama_serve.files.gguf_header import read_header
from llama_serve.files.json import read_json
from llama_serve.files.layout import find_tokenizer, has_metas_layout, is_qwen4
from llama_serve.files.model_kind import read_model_type
from llama_serve.ipc.messages import Kind
from llama_serve.text.chat.infill import find_infiller
from llama_serve.text.chat.load import (
    TemplateFlags,
    template_from_flags,
    template_from_folder,
    template_from_gguf,
)
from llama_serve.text.chat.prompts import PromptBuilder
from llama_serve.text.tokenizers.base import Tokenizer
from llama_serve.text.tokenizers.config import AddedToken, TokenizerConfig, read_tokenizer_config
from llama_serve.text.tokenizers.files import JsonTokenizer
from llama_serve.text.tokenizers.gguf import build_tokenizer
from llama_serve.text.tokenizers.gguf_metadata import read_sampling, read_vocabulary
from llama_serve.text.tokenizers.load import load_tokenizer
from llama_serve.text.tokenizers.markers import list_turn_ends

# transformers 5 ignores add_bos_token if there is a tokenizer.json. Models of these types were
# published for transformers 4, and some, such as DeepSeek Coder, get their BOS only from that key.
_HONOUR_ADD_BOS_TOKEN = (None, "llama", "mistral", "qwen2", "qwen3")


class GenerationConfig(Struct, frozen=True):
    eos_token_id: int | list[int] | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: RepeatPenalty | None = None
    suppress_tokens: list[int] | None = None  # never sampled


class _ModelConfig(Struct):
    model_type: str | None = None
    eos_token_id: int | list[int] | None = None
    vocab_size: int | None = None
    text_config: "_ModelConfig | None" = None  # the language model inside a multimodal one


@dataclass(frozen=True)
class ModelText:
    tokenizer: Tokenizer
    prompts: PromptBuilder
    end_ids: frozenset[int]
    generation_config: GenerationConfig


def read_served_text(
    path: Path, settings: Settings, adapter_folder: str | None = None
) -> ModelText:
    """Read a model that the ranks run, with the server's flags applied.

    A LoRA adapter that was saved with a tokenizer has its own chat template, and perhaps tokens.
    """
    tokenizer_path, flags = _flag_path(settings.tokenizer_path), _template_flags(settings)
    if adapter_folder and find_tokenizer(adapter := Path(adapter_folder), read_model_type(path)):
        text = _read_folder(path if path.is_dir() else adapter, tokenizer_path, flags, adapter)
    else:
        text = read_model_text(path, tokenizer_path, *flags)
    return replace(text, prompts=text.prompts.with_settings(settings))


def read_worker_text(
    folder: Path, settings: Settings, tokenizer_json: str, kind: Kind
) -> ModelText:
    """Read a model that the transformers worker runs, with the tokenizer that the worker built."""
    try:
        tokenizer = JsonTokenizer(tokenizer_json)
    except ValueError as error:
        raise FatalError(f"cannot use the tokenizer of {folder}: {first_line(error)}") from None
    if kind == "seq2seq":
        tokenizer.feed_encoder()
    text = _read_folder(folder, tokenizer, _template_flags(settings))
    prompts = replace(text.prompts.with_settings(settings), chat_needs_bos=tokenizer.feeds_encoder)
    return replace(text, prompts=prompts)


def read_model_text(
    path: Path,  # a folder, or a GGUF file
    tokenizer_path: Path | None = None,
    chat_template: str | None = None,  # a built-in template's name, or Jinja text
    chat_template_file: Path | None = None,
) -> ModelText:
    """Raises FatalError, naming the file or flag at fault."""
    read = _read_gguf if path.is_file() else _read_folder
    return read(path, tokenizer_path, TemplateFlags(chat_template, chat_template_file))


def _template_flags(settings: Settings) -> TemplateFlags:
    return TemplateFlags(settings.chat_template, _flag_path(settings.chat_template_file))


def _flag_path(flag: str | None) -> Path | None:
    return Path(flag).expanduser() if flag else None


def _read_folder(
    folder: Path, source: Tokenizer | Path | None, flags: TemplateFlags, adapter: Path | None = None
) -> ModelText:
    is_meta = has_metas_layout(folder)
    model_path = folder / ("params.json" if is_meta else "config.json")
    model = read_json(model_path, _ModelConfig, _ModelConfig())
    language_model = model.text_config or model
    generation = read_json(folder / "generation_config.json", GenerationConfig, GenerationConfig())
    folder = adapter or folder  # from here on, the place of the tokenizer and chat template
    config = replace(read_tokenizer_config(folder), model_type=model.model_type)
    if model.model_type not in _HONOUR_ADD_BOS_TOKEN and (folder / "tokenizer.json").exists():
        config = replace(config, add_bos_token=None)

    stated_size = language_model.vocab_size or model.vocab_size or -1  # Meta writes -1.
    vocab_size = stated_size if stated_size > 0 and not adapter else sys.maxsize
    if isinstance(source, Tokenizer):
        tokenizer = source
    else:
        tokenizer = load_tokenizer(source or folder, config, vocab_size)

    special = config.special_tokens
    end_ids = [tokenizer.markers.get(special.get("eos_token", ""))]
    for listed in (model.eos_token_id, language_model.eos_token_id, generation.eos_token_id):
        end_ids += listed if isinstance(listed, list) else [listed]
    template = template_from_flags(flags, tokenizer, special)
    template = template or template_from_folder(folder, tokenizer, config, is_meta)
    prompts = PromptBuilder(tokenizer, template, find_infiller(tokenizer, vocab_size))
    return ModelText(tokenizer, prompts, _all_end_ids(prompts, end_ids), generation)


def _read_gguf(path: Path, tokenizer_path: Path | None, flags: TemplateFlags) -> ModelText:
    metadata = read_header(path).metadata
    try:
        vocabulary, sampling = read_vocabulary(metadata), read_sampling(metadata)
    except ValueError as error:
        raise FatalError(f"cannot read the metadata of {path}: {first_line(error)}") from None
    vocab_size, special = len(vocabulary.tokens) or sys.maxsize, vocabulary.special_tokens
    if tokenizer_path:
        markers, model_type = vocabulary.markers, vocabulary.architecture
        if is_qwen4(model_type):  # A tiktoken file lacks the user-defined tokens too.
            markers |= vocabulary.user_defined
        added = {id_: AddedToken(marker) for marker, id_ in markers.items()}
        config = TokenizerConfig(special, added, vocabulary.add_bos_token, model_type=model_type)
        tokenizer = load_tokenizer(tokenizer_path, config, vocab_size)
    else:
        try:
            tokenizer = build_tokenizer(vocabulary)
        except (ValueError, RuntimeError) as error:
            raise NoTokenizerError(
                f"cannot use the tokenizer in {path}: {first_line(error)}",
                "the model's tokenizer.json or tokenizer.model",
            ) from None

    template = template_from_flags(flags, tokenizer, special)
    template = template or template_from_gguf(path, vocabulary, tokenizer)
    infiller = find_infiller(tokenizer, vocab_size, vocabulary.infill_format)
    prompts = PromptBuilder(tokenizer, template, infiller, chat_needs_bos=True)
    generation = GenerationConfig(
        temperature=sampling.temp,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.penalty_repeat,
        suppress_tokens=vocabulary.suppress_tokens,
    )
    return ModelText(tokenizer, prompts, _all_end_ids(prompts, vocabulary.end_ids), generation)


def _all_end_ids(prompts: PromptBuilder, declared: Iterable[int | None]) -> frozenset[int]:
    markers = prompts.tokenizer.markers
    ids = [*declared, prompts.tokenizer.eos_id, *map(markers.get, list_turn_ends(markers))]
    if prompts.infiller:
        ids += prompts.infiller.end_ids
    return frozenset(id_ for id_ in ids if id_ is not None and id_ >= 0)
