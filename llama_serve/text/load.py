"""Reads what a model's folder or GGUF file says of text: tokenizer, template, ends, sampling."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from jinja2 import TemplateError
from msgspec import Struct

from llama_serve.config.settings import Fraction, RepeatPenalty, Settings, Temperature, TopK
from llama_serve.errors import FatalError, first_line
from llama_serve.files.gguf_header import read_header
from llama_serve.files.json import read_json
from llama_serve.files.layout import has_metas_layout
from llama_serve.files.text import read_text
from llama_serve.ipc.messages import Kind
from llama_serve.text.chat.infill import find_infiller
from llama_serve.text.chat.prompts import PromptBuilder
from llama_serve.text.chat.template import ChatTemplate, builtin_template
from llama_serve.text.tokenizers.base import Tokenizer
from llama_serve.text.tokenizers.files import JsonTokenizer, read_tokenizer
from llama_serve.text.tokenizers.gguf import build_tokenizer
from llama_serve.text.tokenizers.gguf_metadata import Vocabulary, read_sampling, read_vocabulary

# Models end their turns with these even where their configuration names only one of them.
END_MARKERS = (
    "</s>",
    "<step>",
    "▁<EOT>",
    "<end_of_turn>",
    "<|EOT|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
)
# With the strings that end a turn, for a vocabulary that has no control token for them.
BUILTIN_TEMPLATES = {
    "chatml": ("<|im_end|>",),
    "codellama-70b": ("<step>",),
    "gemma": ("<end_of_turn>",),
    "llama2": ("</s>",),
    "llama3": ("<|eot_id|>",),
    "transcript": ("\n\nUser:", "\nUser:"),
    "zephyr": ("</s>",),
}
# For a GGUF file that has no template: the first whose marker is in the vocabulary.
_TEMPLATE_BY_MARKER = {
    "<|im_end|>": "chatml",
    "<|eot_id|>": "llama3",
    "<step>": "codellama-70b",
    "<end_of_turn>": "gemma",
    "<s>": "llama2",
}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")

# From the tokenizer's own special tokens and the model's, to the template that a flag asks for.
_GivenTemplate = Callable[[dict[str, str], dict[str, str]], ChatTemplate | None]


class GenerationConfig(Struct, frozen=True):
    eos_token_id: int | list[int] | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: RepeatPenalty | None = None


class _ModelConfig(Struct):
    eos_token_id: int | list[int] | None = None
    vocab_size: int | None = None


class _Token(Struct):
    content: str


class _NamedTemplate(Struct):
    name: str
    template: str


class _TokenizerConfig(Struct):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    add_bos_token: bool | None = None
    added_tokens_decoder: dict[int, _Token] = {}
    chat_template: str | list[_NamedTemplate] | None = None

    def special_tokens(self) -> dict[str, str]:
        names = ("bos_token", "eos_token", "pad_token", "unk_token")
        given = {name: token for name in names if (token := getattr(self, name))}
        return {name: getattr(token, "content", token) for name, token in given.items()}


@dataclass(frozen=True)
class ModelText:
    tokenizer: Tokenizer
    prompts: PromptBuilder
    end_ids: frozenset[int]
    generation_config: GenerationConfig


def read_served_text(path: Path, settings: Settings) -> ModelText:
    """With the flags' overrides, so that the facade and the engine read the same."""
    flags = settings.tokenizer_path, settings.chat_template_file
    tokenizer_path, template_file = (Path(flag).expanduser() if flag else None for flag in flags)
    text = read_model_text(path, tokenizer_path, settings.chat_template, template_file)
    return replace(text, prompts=text.prompts.with_settings(settings))


def read_worker_text(
    folder: Path, settings: Settings, tokenizer_json: str, kind: Kind
) -> ModelText:
    """For a model that transformers runs, with the tokenizer that it has made of the folder."""
    try:
        tokenizer = JsonTokenizer(tokenizer_json)
    except ValueError as error:
        raise FatalError(f"cannot use the tokenizer of {folder}: {first_line(error)}") from None
    if kind == "seq2seq":
        tokenizer.feed_encoder()
    file = Path(settings.chat_template_file).expanduser() if settings.chat_template_file else None
    text = _read_folder(folder, tokenizer, partial(_given_template, settings.chat_template, file))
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
    return read(path, tokenizer_path, partial(_given_template, chat_template, chat_template_file))


def _read_folder(folder: Path, source: Tokenizer | Path | None, given: _GivenTemplate) -> ModelText:
    is_meta = has_metas_layout(folder)
    model = _read_json(folder / ("params.json" if is_meta else "config.json"), _ModelConfig)
    generation = _read_json(folder / "generation_config.json", GenerationConfig)
    config = _read_json(folder / "tokenizer_config.json", _TokenizerConfig)
    special = _read_json(folder / "special_tokens_map.json", _TokenizerConfig).special_tokens()
    special |= config.special_tokens()

    vocab_size = model.vocab_size if model.vocab_size and model.vocab_size > 0 else sys.maxsize
    added = {token.content: id_ for id_, token in config.added_tokens_decoder.items()}
    if isinstance(source, Tokenizer):
        tokenizer = source
    else:
        tokenizer = _read_tokenizer(source or folder, added, vocab_size)
        _settle_bos(tokenizer, config.add_bos_token, special)

    end_ids = [tokenizer.markers.get(special.get("eos_token", ""))]
    for listed in (model.eos_token_id, generation.eos_token_id):
        end_ids += listed if isinstance(listed, list) else [listed]
    own = _own_tokens(tokenizer)
    template = (
        given(own, special)
        or _folders_template(folder, config, own | special)
        or _usual_template(tokenizer, is_meta, own)
    )
    prompts = PromptBuilder(tokenizer, template, find_infiller(tokenizer, vocab_size))
    return ModelText(tokenizer, prompts, _all_end_ids(prompts, end_ids), generation)


def _read_gguf(path: Path, tokenizer_path: Path | None, given: _GivenTemplate) -> ModelText:
    metadata = read_header(path).metadata
    try:
        vocabulary, sampling = read_vocabulary(metadata), read_sampling(metadata)
    except ValueError as error:
        raise FatalError(f"cannot read the metadata of {path}: {first_line(error)}") from None
    vocab_size, special = len(vocabulary.tokens) or sys.maxsize, vocabulary.special_tokens
    if tokenizer_path:
        tokenizer = _read_tokenizer(tokenizer_path, vocabulary.markers, vocab_size)
        _settle_bos(tokenizer, vocabulary.add_bos_token, special)
    else:
        try:
            tokenizer = build_tokenizer(vocabulary)
        except (ValueError, RuntimeError) as error:
            raise FatalError(
                f"cannot use the tokenizer in {path}: {first_line(error)}; "
                "name the model's tokenizer.json or tokenizer.model with --tokenizer_path"
            ) from None

    own = _own_tokens(tokenizer)
    template = given(own, special) or _ggufs_template(path, vocabulary, tokenizer, own)
    infiller = find_infiller(tokenizer, vocab_size, vocabulary.infill_format)
    prompts = PromptBuilder(tokenizer, template, infiller, chat_needs_bos=True)
    generation = GenerationConfig(
        temperature=sampling.temp,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.penalty_repeat,
    )
    return ModelText(tokenizer, prompts, _all_end_ids(prompts, vocabulary.end_ids), generation)


def _read_tokenizer(place: Path, added: dict[str, int], vocab_size: int) -> Tokenizer:
    path = _find_tokenizer(place)
    tokenizer = read_tokenizer(path, added)
    # A few markers past the model's vocabulary are common and harmless. Ordinary tokens are not.
    if vocab_size < tokenizer.size - len(tokenizer.markers):
        raise FatalError(
            f"the tokenizer {path} is another model's: it has {tokenizer.size} tokens, "
            f"and this model has {vocab_size}"
        )
    return tokenizer


def _settle_bos(tokenizer: Tokenizer, adds_bos: bool | None, special: dict[str, str]) -> None:
    if adds_bos is not None:
        bos_id = tokenizer.markers.get(special.get("bos_token", ""), tokenizer.bos_id)
        tokenizer.bos_id = bos_id if adds_bos else None


def _own_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    return {name: tokenizer.decode([id_]) for name, id_ in ids.items() if id_ is not None}


def _all_end_ids(prompts: PromptBuilder, declared: Iterable[int | None]) -> frozenset[int]:
    tokenizer = prompts.tokenizer
    ids = [*declared, tokenizer.eos_id, *map(tokenizer.markers.get, END_MARKERS)]
    if prompts.infiller:
        ids += prompts.infiller.end_ids
    return frozenset(id_ for id_ in ids if id_ is not None and id_ >= 0)


def _find_tokenizer(path: Path) -> Path:
    for candidate in (path, *(path / name for name in _TOKENIZER_FILES)):
        if candidate.is_file():
            return candidate
    raise FatalError(
        f"no tokenizer.json or tokenizer.model at {path}; name one with --tokenizer_path"
    )


def _given_template(
    source: str | None, path: Path | None, own: dict[str, str], special: dict[str, str]
) -> ChatTemplate | None:
    if source and path:
        raise FatalError("give --chat_template or --chat_template_file, not both")
    try:
        source = read_text(path) if path else source
        if source is None:
            return None
        if (name := source.strip()) in BUILTIN_TEMPLATES:
            return _builtin(name, own)
        if "{{" not in source and "{%" not in source:
            raise ValueError(f"it is neither Jinja nor one of {', '.join(BUILTIN_TEMPLATES)}")
        return ChatTemplate(source, own | special)
    except (OSError, ValueError, TemplateError) as error:
        flag = f"--chat_template_file {path}" if path else "--chat_template"
        raise FatalError(f"cannot use {flag}: {first_line(error)}") from None


def _folders_template(
    folder: Path, config: _TokenizerConfig, special: dict[str, str]
) -> ChatTemplate | None:
    source, path = config.chat_template, folder / "chat_template.jinja"
    try:
        if path.is_file():
            source = read_text(path)
        else:
            path = folder / "tokenizer_config.json"
        if isinstance(source, list) and source:
            named = {entry.name: entry.template for entry in source}
            source = named.get("default", source[0].template)
        if isinstance(source, str) and source:
            return ChatTemplate(source, special)
    except (OSError, ValueError, TemplateError) as error:
        raise FatalError(f"cannot read the chat template in {path}: {first_line(error)}") from None
    return None


def _ggufs_template(
    path: Path, vocabulary: Vocabulary, tokenizer: Tokenizer, own: dict[str, str]
) -> ChatTemplate:
    usual = (name for marker, name in _TEMPLATE_BY_MARKER.items() if marker in tokenizer.markers)
    source = vocabulary.template or vocabulary.tool_template or next(usual, "transcript")
    if source in BUILTIN_TEMPLATES:
        return _builtin(source, own)
    try:
        return ChatTemplate(source, own | vocabulary.special_tokens, (), vocabulary.tool_template)
    except TemplateError as error:
        raise FatalError(
            f"cannot read the chat template in {path}: {first_line(error)}; "
            "name another with --chat_template"
        ) from None


def _builtin(name: str, own: dict[str, str]) -> ChatTemplate:
    return ChatTemplate(builtin_template(name), own, BUILTIN_TEMPLATES[name])


def _usual_template(tokenizer: Tokenizer, is_meta: bool, own: dict[str, str]) -> ChatTemplate:
    if tokenizer.feeds_encoder:
        return ChatTemplate(builtin_template("plain"), own)
    if not is_meta:
        return _builtin("transcript", own)
    if "<|eot_id|>" in tokenizer.markers:
        return ChatTemplate(builtin_template("llama3"), own)
    is_70b = "<step>" in tokenizer.markers
    return ChatTemplate(builtin_template("codellama-70b" if is_70b else "llama2"), own)


_Config = TypeVar("_Config", bound=Struct)


def _read_json(path: Path, kind: type[_Config]) -> _Config:
    """A missing file reads as an empty one."""
    return read_json(path, kind, kind())
