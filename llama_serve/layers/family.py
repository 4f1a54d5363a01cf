"""All that the server knows of a model family. Each module of models/ defines one, as FAMILY."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec

from llama_serve.layers.block import Block, Ends
from llama_serve.layers.config import DecoderConfig
from llama_serve.layers.loader import Loader
from llama_serve.layers.mtp import AnyMtpHead
from llama_serve.weights.checkpoint import ConfigValues
from llama_serve.weights.gguf_config import GgufMapping
from llama_serve.weights.views import View

Config = TypeVar("Config", bound=DecoderConfig)

# The sizes under every family's `tiny` variants. None is a multiple of a vector's width, so that
# kernels meet ragged edges, and several ranks get unequal shares.
TINY_SIZES: ConfigValues = {
    "vocab_size": 701,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16_384,
}


@dataclass(frozen=True, kw_only=True)
class Family(Generic[Config]):
    model_types: tuple[str, ...]  # config.json's; the first is the family's name
    config: type[Config]
    # Builds one hidden layer. The Loader is that of `model.layers.N`, and the integer is N.
    block: Callable[[Config, Loader, int], Block]
    ends: Callable[[Config, Loader], Ends] = Ends
    # Builds the head for multi-token prediction, if the family's models may come with one. The
    # Loader has no prefix, and its `layer` is the number after the last hidden layer's.
    mtp: Callable[[Config, Loader], AnyMtpHead] | None = None
    # Other names that config.json may have for a field, as in transformers' `attribute_map`.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # By model type, the defaults that differ from those of `config`.
    defaults: Mapping[str, ConfigValues] = field(default_factory=dict)
    # Dotted parts of stored tensors' names, and what the layers call them. They apply in order.
    renames: Mapping[str, str] = field(default_factory=dict)
    # Where Hugging Face's files keep a tensor that a layer asks for, if it is part of another.
    find_view: Callable[[Config, str], View | None] = lambda config, name: None
    overflows_float16: bool = False  # if its activations may; `--dtype auto` then avoids that
    gguf: GgufMapping | None = None
    # Model types that keep a decoder in `text_config`, beside a vision tower that a worker runs.
    # Each function gives the decoder's own config values, model_type included.
    wrappers: Mapping[str, Callable[[ConfigValues], ConfigValues]] = field(default_factory=dict)
    # Small test models by name, each as its config values beyond TINY_SIZES. Between them they
    # should use every option, since the contract test compares these alone with transformers.
    tiny: Mapping[str, ConfigValues]
    not_in_gguf: tuple[str, ...] = ()  # those of them whose options a GGUF file cannot state

    def tiny_values(self, name: str) -> dict[str, Any]:
        return {"model_type": self.model_types[0], **TINY_SIZES, **self.tiny[name]}


AnyFamily = Family[Any]


def text_half(model_type: str, is_tied: bool = True) -> Callable[[ConfigValues], ConfigValues]:
    """An entry of `Family.wrappers`, with its defaults. The wrapper says if the head is tied."""

    def unwrap(values: ConfigValues) -> ConfigValues:
        text = msgspec.convert(values.get("text_config"), dict[str, Any])
        tied = {"tie_word_embeddings": bool(values.get("tie_word_embeddings", is_tied))}
        return {"model_type": model_type} | text | tied

    return unwrap
