"""Dense Qwen4: Qwen3.5 with several residual streams, and with sparse attention.

It is published in a wrapper with a vision tower. Its indexer shares the layer's M-RoPE.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal, Self

from msgspec import Meta, structs

from llama_serve.errors import UnsupportedModelError
from llama_serve.layers.block import Block, Layer
from llama_serve.layers.config import FULL, MAX_HEAD_SIZE
from llama_serve.layers.family import Family, text_half
from llama_serve.layers.indexer import Indexer, IndexerShape
from llama_serve.layers.loader import Loader
from llama_serve.layers.mtp import StreamMtpHead
from llama_serve.layers.streams import StreamEnds, StreamMixer, StreamResidual, Streams
from llama_serve.models import qwen3_5, qwen3_5_moe
from llama_serve.weights.checkpoint import Positive, Size


class Config(qwen3_5_moe.Config, frozen=True, kw_only=True):
    """The fields for experts are there for qwen4_moe.py."""

    partial_rotary_factor: Positive = 1.0
    output_gate_type: Literal["sigmoid", "silu"] | None = None  # of the recurrent layers
    hc_count: Annotated[int, Meta(ge=2, le=16)] = 4
    hc_lowrank: Size = 320
    indexer_n_heads: qwen3_5.NumHeads | None = 16
    indexer_kv_heads: Size | None = 1
    indexer_head_dim: Annotated[int, Meta(ge=1, le=MAX_HEAD_SIZE)] | None = 256
    indexer_budget: Annotated[int, Meta(ge=1, le=1 << 16)] | None = 2048
    indexer_compress_ratio: Size | None = 4
    gguf_fuses_inject: bool = False

    @property
    def attention_types(self) -> tuple[str, ...]:
        return FULL, "indexed_attention", "qwen_sparse_attention"

    @property
    def streams(self) -> Streams:
        return Streams(self.hc_count, self.hidden_size, self.hc_lowrank, self.gguf_fuses_inject)

    def with_few_experts(self, size: int) -> Self:
        """Choosing keys is as sensitive to rounding as choosing experts, so all are chosen."""
        return structs.replace(super().with_few_experts(size), indexer_budget=1024)


def indexer(config: Config, load: Loader) -> Indexer | None:
    """As in llama.cpp, attention is dense if no ratio is given."""
    num_heads, head_dim = config.indexer_n_heads, config.indexer_head_dim
    budget, ratio = config.indexer_budget, config.indexer_compress_ratio
    if not (num_heads and head_dim and budget and ratio):
        (load / "self_attn").skip("indexer")
        return None
    if config.indexer_kv_heads != 1:
        raise UnsupportedModelError(f"its indexer has {config.indexer_kv_heads} key heads, not 1")
    shape = IndexerShape(num_heads, head_dim, budget, ratio, is_fused=not config.gguf_layout)
    return Indexer(load / "self_attn.indexer", config.hidden_size, shape, config.rotary_dim)


def streams_block(config: Config, load: Loader, is_recurrent: bool, feed_forward: Layer) -> Block:
    load, streams = load.zero_centred, config.streams
    if is_recurrent:
        mixer: Layer = qwen3_5.delta_net(config, load, config.output_gate_type == "sigmoid")
    else:
        mixer = qwen3_5.attention(config, load, indexer(config, load))
    return (
        StreamResidual(StreamMixer(load / "attn_hyper_connection", streams), mixer),
        StreamResidual(StreamMixer(load / "mlp_hyper_connection", streams), feed_forward),
    )


def block(config: Config, load: Loader, layer: int) -> Block:
    return streams_block(config, load, config.is_recurrent(layer), qwen3_5.mlp(config, load))


def ends(config: Config, load: Loader) -> StreamEnds:
    return StreamEnds(config, load.zero_centred, config.streams)


def mtp(config: Config, load: Loader, feed_forward: Callable[[Loader], Layer]) -> StreamMtpHead:
    names = qwen3_5.MTP_NAMES._replace(output="hyper_connection_mixer")
    if not config.gguf_layout:  # The converter joins them.
        names = names._replace(projection=("fc_embedding", "fc_hidden"))
    layer = load / qwen3_5.MTP_LAYER
    block = streams_block(config, layer, False, feed_forward(layer))
    return StreamMtpHead(load.zero_centred / "model.mtp", names, config.streams, block)


# With few heads many scores are exactly 0, and the choice among those is anybody's.
TINY = qwen3_5.TINY | {"hc_lowrank": 20, "partial_rotary_factor": 0.25, "indexer_n_heads": 20}
TINY |= {"indexer_kv_heads": 1, "indexer_head_dim": 24}
TINY |= {"indexer_budget": 16, "indexer_compress_ratio": 4}

FAMILY = Family(
    model_types=("qwen4_text",),
    config=Config,
    block=block,
    ends=ends,
    mtp=lambda config, load: mtp(config, load, partial(qwen3_5.mlp, config)),
    wrappers={"qwen4": text_half("qwen4_text", is_tied=False)},
    tiny={"qwen4_text": TINY | {"hc_count": 3, "indexer_compress_ratio": 2}},
)
