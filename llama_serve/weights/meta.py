"""Meta's layout: params.json beside consolidated.NN.pth, one file for each of Meta's ranks."""

from functools import cache
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from llama_serve.errors import FatalError
from llama_serve.files.json import read_json
from llama_serve.quant.format import STORED_DTYPES
from llama_serve.weights.checkpoint import (
    ConfigValues,
    Positive,
    Shape,
    Size,
    StoredCheckpoint,
    index_of,
    pairs_to_halves,
)
from llama_serve.weights.tensor_files import open_tensor_file

META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.norm": "norm",
    "lm_head": "output",
    "model.layers": "layers",
    "input_layernorm": "attention_norm",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}
ROW_PARALLEL = ("attention.wo.weight", "feed_forward.w2.weight")  # cut along their inputs


class MetaCheckpoint(StoredCheckpoint):
    def __init__(self, folder: Path) -> None:
        self.path = folder
        params = read_json(folder / "params.json", _Params)
        self._hidden_size, self.row_unit = params.dim, params.dim // params.n_heads
        count = len(list(folder.glob("consolidated.[0-9][0-9].pth")))
        self._paths = [folder / f"consolidated.{shard:02}.pth" for shard in range(max(count, 1))]
        self._open = cache(open_tensor_file)
        self._shard_shapes, *others = (
            {key: tensor.shape for key, tensor in self._open(path).items()} for path in self._paths
        )
        head = self.shape_of("lm_head.weight")
        if not head or any(other != self._shard_shapes for other in others):
            raise FatalError(f"the .pth files in {folder} are not the shards of one Llama model")
        if (stored := self._open(self._paths[0])["output.weight"].type) not in STORED_DTYPES:
            raise FatalError(f"{folder} holds {stored}; only BF16, F16 and F32 load")
        self.dtype = STORED_DTYPES[stored]
        self.config_values = params.to_config_values(vocab_size=head[0])
        self.check({"model.layers.0.self_attn.q_proj.weight": (params.dim, params.dim)})

    def shape_of(self, name: str) -> Shape | None:
        if (shape := self._shard_shapes.get(key := _meta_name(name))) is None:
            return None
        axis = self._cut_axis(key)
        return tuple(size * len(self._paths) if i == axis else size for i, size in enumerate(shape))

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Tensor:
        part = self._join(_meta_name(name), [rows, columns])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            return pairs_to_halves(part, self.row_unit)
        return part

    def unmap(self) -> None:
        self._open.cache_clear()

    def _cut_axis(self, key: str) -> int | None:
        """The axis along which Meta's ranks shared a tensor. None if each has a whole copy."""
        if len(shape := self._shard_shapes[key]) != 2:
            return None
        if key == "tok_embeddings.weight":  # Llama 2 cuts its width, and Llama 3 its vocabulary.
            return int(shape[1] != self._hidden_size)
        return int(key.endswith(ROW_PARALLEL))

    def _join(self, key: str, spans: list[range | None]) -> Tensor:
        def read_shard(shard: int) -> Tensor:
            part: Tensor = self._open(self._paths[shard])[key].data[index_of(*spans)]
            return part

        if (axis := self._cut_axis(key)) is None:
            return read_shard(0)
        size = self._shard_shapes[key][axis]
        wanted = spans[axis] or range(size * len(self._paths))
        pieces = []
        for shard in range(wanted.start // size, (wanted.stop - 1) // size + 1):
            spans[axis] = range(max(wanted.start - shard * size, 0), wanted.stop - shard * size)
            pieces.append(read_shard(shard))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def _meta_name(name: str) -> str:
    for ours, theirs in META_NAMES.items():
        name = name.replace(ours, theirs)
    return name


class _Params(msgspec.Struct, kw_only=True):
    dim: Size
    n_layers: Size
    n_heads: Size
    n_kv_heads: Size | None = None
    multiple_of: Size = 256
    ffn_dim_multiplier: Positive | None = None
    norm_eps: float = 1e-5
    rope_theta: Positive = 10_000.0
    use_scaled_rope: bool = False

    def to_config_values(self, vocab_size: int) -> ConfigValues:
        ffn_size = int(8 * self.dim // 3 * (self.ffn_dim_multiplier or 1))
        # params.json states neither the context nor the RoPE factor, so both follow the release.
        context = {500_000.0: 8192, 1_000_000.0: 16_384}.get(self.rope_theta, 4096)
        scaling = None
        if self.use_scaled_rope:
            is_small_llama_3_2 = (self.dim, self.n_layers) in ((2048, 16), (3072, 28))
            scaling = {
                "rope_type": "llama3",
                "factor": 32 if is_small_llama_3_2 else 8,
                "original_max_position_embeddings": 8192,
            }
            context = 131_072
        return {
            "model_type": "llama",
            "vocab_size": vocab_size,
            "hidden_size": self.dim,
            "intermediate_size": -(-ffn_size // self.multiple_of) * self.multiple_of,
            "num_hidden_layers": self.n_layers,
            "num_attention_heads": self.n_heads,
            "num_key_value_heads": self.n_kv_heads,
            "max_position_embeddings": context,
            "rms_norm_eps": self.norm_eps,
            "rope_theta": self.rope_theta,
            "rope_scaling": scaling,
        }
