"""Qwen4-35B-A3B and Qwen3.8-Flash-Next (`qwen4_exp`): Qwen4 with experts and an n-gram table."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Self

import msgspec
from msgspec import Meta, structs

from llama_serve.layers.block import Block
from llama_serve.layers.config import NumExperts
from llama_serve.layers.family import Family, text_half
from llama_serve.layers.loader import Loader
from llama_serve.layers.mtp import StreamMtpHead
from llama_serve.layers.ngram_embedding import NgramEmbedding
from llama_serve.layers.streams import DOWN, FUSED, INJECT, WideResidual
from llama_serve.models import qwen3_5, qwen3_5_moe, qwen4
from llama_serve.quant.ngram_table import TableShape
from llama_serve.weights.checkpoint import ConfigValues, Size
from llama_serve.weights.gguf_config import GgufValues


class Config(qwen4.Config, frozen=True, kw_only=True):
    num_experts: NumExperts = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    indexer_n_heads: qwen3_5.NumHeads | None = 4
    ple_layer_ids: list[Size] | None = []  # the layers with an n-gram embedding, counted from 1
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: qwen3_5.NumTaps = 4
    ngram_size: Annotated[int, Meta(ge=2, le=8)] = 3
    heads_per_ngram: Annotated[int, Meta(ge=1, le=64)] = 8
    eos_token_id: int | list[int] | None = None  # No n-gram reaches back past the first of them.

    def shrink(self, vocab_size: int, hidden_size: int, intermediate_size: int) -> Self:
        small = super().shrink(vocab_size, hidden_size, intermediate_size)
        ngrams = {"ple_layer_ids": self.ple_layer_ids and [1], "eos_token_id": 0}
        return structs.replace(
            small, ple_embed_dim=self.ple_embed_dim or self.hidden_size, **ngrams
        )


def ngram_embedding(config: Config, load: Loader) -> WideResidual:
    num_heads = (config.ngram_size - 1) * config.heads_per_ngram
    width, spare = divmod(config.ple_embed_dim or config.hidden_size, num_heads)
    if spare:
        raise ValueError(f"impossible shape: ple_embed_dim does not divide into {num_heads} heads")
    ids = config.eos_token_id
    end_id = next(iter(ids), None) if isinstance(ids, list) else ids
    if end_id is None or not 0 <= end_id < config.vocab_size:
        raise ValueError("its n-gram embedding needs an eos_token_id from the vocabulary")
    shape, streams = (
        TableShape(config.ngram_size, num_heads, width, config.vocab_size),
        config.streams,
    )
    layer = NgramEmbedding(load, streams, shape, config.ple_conv_kernel_size, end_id)
    return WideResidual(streams, load.norm("norm_query", streams.width), layer)


def block(config: Config, load: Loader, layer: int) -> Block:
    moe = qwen3_5_moe.moe(config, load, config.norm_topk_prob)
    residuals = qwen4.streams_block(config, load, config.is_recurrent(layer), moe)
    if layer + 1 in (config.ple_layer_ids or ()):
        return ngram_embedding(config, load.zero_centred / "ple"), *residuals
    return residuals


def mtp(config: Config, load: Loader) -> StreamMtpHead:
    moe = partial(qwen3_5_moe.moe, config, renormalizes=config.norm_topk_prob)
    return qwen4.mtp(config, load, moe)


class _Keys(msgspec.Struct):
    """A list whose entries are all equal comes as one number."""

    ratios: int | list[int] = msgspec.field(name="attention.compress_ratios", default=0)
    ngram_layers: int | list[int] = msgspec.field(name="ple.layers", default_factory=list)
    ngram_size: int = msgspec.field(name="ple.ngram_size", default=3)
    heads_per_ngram: int = msgspec.field(name="ple.heads_per_ngram", default=8)
    row_width: int = msgspec.field(name="embedding_length_per_layer_input", default=0)
    end_id: int | None = msgspec.field(name="ple.eos_token_id", default=None)


def from_gguf(file: GgufValues) -> ConfigValues:
    keys = msgspec.convert(file.keys, _Keys)
    ratios, layers = ([v] if isinstance(v, int) else v for v in (keys.ratios, keys.ngram_layers))
    if len({*ratios} - {0}) > 1 or len(layers) > 1:
        raise ValueError(
            "it has several compression ratios, or several n-gram layers for one table"
        )
    return {
        **qwen3_5.from_gguf(file),
        "indexer_compress_ratio": max(ratios, default=0) or None,
        "ple_layer_ids": [layer + 1 for layer in layers],
        "ple_embed_dim": (keys.ngram_size - 1) * keys.heads_per_ngram * keys.row_width or None,
        "eos_token_id": keys.end_id,
        "gguf_fuses_inject": file.has_in_a_layer("hc_attn_down_inject.weight"),
    }


_MIXERS = {"attn_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn"}
_MIXERS["model.hyper_connection_mixer"] = "output_hc"
_MIXERS["mtp.hyper_connection_mixer"] = "nextn.hc_head"
_MIXER_PARTS = {"hc_norm": "norm", DOWN: "down", INJECT: "inject", FUSED: "down_inject"}
_MIXER_PARTS["input_mix_weight_up"] = "up"
_NGRAM_NORMS = "norm_key", "norm_query", "norm_conv"

GGUF = replace(
    qwen3_5_moe.GGUF,
    architecture="qwen4exp",
    keys={
        **qwen3_5_moe.GGUF.keys,
        "hc_count": "hyper_connection.count",
        "hc_lowrank": "hyper_connection.low_rank",
        "indexer_n_heads": "attention.indexer.head_count",
        "indexer_head_dim": "attention.indexer.key_length",
        "indexer_budget": "attention.indexer.top_k",
        "ngram_size": "ple.ngram_size",
        "heads_per_ngram": "ple.heads_per_ngram",
        "ple_conv_kernel_size": "ple.conv_kernel",
    },
    defaults={"output_gate_type": "sigmoid"},
    names={
        **qwen3_5_moe.GGUF.names,
        **{f"{m}.{p}": f"{_MIXERS[m]}_{_MIXER_PARTS[p]}" for m in _MIXERS for p in _MIXER_PARTS},
        **{f"self_attn.indexer.{x}_proj": f"indexer.{x}_proj" for x in "qk"},
        **{f"self_attn.indexer.{x}_layernorm": f"indexer.{x}_norm" for x in "qk"},
        **{f"ple.{name}": f"ple_{name}" for name in (*_NGRAM_NORMS, "conv1d")},
        "self_attn.indexer": "indexer",
        "ple.key_proj": "ple_key",
        "ple.value_proj": "ple_value",
    },
    shifted_norms=(*qwen3_5.GGUF.shifted_norms, *(f"{name}.weight" for name in _NGRAM_NORMS)),
    derive=from_gguf,
)

_TINY = qwen3_5_moe.TINY | qwen4.TINY | {"ple_layer_ids": [1], "eos_token_id": 2}
_TINY |= {"heads_per_ngram": 2, "ple_embed_dim": 128, "output_gate_type": "sigmoid"}
_TINY |= {"ngram_vocab_size_base": 300, "split_ngram_parts": 4}

FAMILY = Family(
    model_types=("qwen4_moe_text", "qwen4_exp_text"),
    config=Config,
    block=block,
    ends=qwen4.ends,
    mtp=mtp,
    defaults={
        "qwen4_exp_text": {
            f"indexer_{name}": None
            for name in ("n_heads", "kv_heads", "head_dim", "budget", "compress_ratio")
        }
    },
    wrappers={
        name: text_half(f"{name}_text", is_tied=False) for name in ("qwen4_moe", "qwen4_exp")
    },
    gguf=GGUF,
    tiny={"qwen4_moe_text": _TINY},
)
