"""Meta's layout: params.json beside consolidated.NN.pth, one file for each of Meta's ranks."""

import pickle
from functools import cache
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from llama_serve.errors import FatalError, first_line
from llama_serve.files.json import read_json
from llama_serve.weights.checkpoint import FLOAT_DTYPES, Checkpoint, check_tensors, index_of
from llama_serve.weights.config import ModelConfig, Size
from llama_serve.weights.rope import Positive, Rope, pairs_to_halves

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


class MetaCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        params = read_json(folder / "params.json", _Params)
        self._paths = _files(folder)
        self._open = cache(_open)
        first, *others = (
            {name: tuple(tensor.shape) for name, tensor in self._open(path).items()}
            for path in self._paths
        )
        if "output.weight" not in first or any(other != first for other in others):
            raise FatalError(f"the .pth files in {folder} are not the shards of one Llama model")
        self.dtype = self._open(self._paths[0])["output.weight"].dtype
        if self.dtype not in FLOAT_DTYPES.values():
            raise FatalError(f"{folder} holds {self.dtype}; only {', '.join(FLOAT_DTYPES)} load")
        self.config = params.to_config(vocab_size=first["output.weight"][0] * len(self._paths))

        # A tensor was cut along the axis where a shard falls short of the whole. Which one that
        # is differs between releases, for the embedding.
        self._axes: dict[str, int] = {}
        found = {}
        for name, whole in self.config.tensor_shapes().items():
            if shape := list(first.get(_meta_name(name), ())):
                if len(shape) == 2 and tuple(shape) != whole:
                    self._axes[name] = axis = 0 if shape[0] != whole[0] else 1
                    shape[axis] *= len(self._paths)
                found[name] = tuple(shape)
        check_tensors(folder, self.config, found)

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Tensor:
        part = self._join(name, [rows, columns])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            return pairs_to_halves(part, self.config.head_dim)
        return part

    def unmap(self) -> None:
        self._open.cache_clear()

    def _join(self, name: str, spans: list[range | None]) -> Tensor:
        key = _meta_name(name)
        first = self._open(self._paths[0])[key]
        if (axis := self._axes.get(name)) is None:
            return first[index_of(*spans)]
        size = first.shape[axis]
        wanted = spans[axis] or range(size * len(self._paths))
        pieces = []
        for shard in range(wanted.start // size, (wanted.stop - 1) // size + 1):
            spans[axis] = range(max(wanted.start - shard * size, 0), wanted.stop - shard * size)
            pieces.append(self._open(self._paths[shard])[key][index_of(*spans)])
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def _meta_name(name: str) -> str:
    for ours, theirs in META_NAMES.items():
        name = name.replace(ours, theirs)
    return name


def _files(folder: Path) -> list[Path]:
    count = len(list(folder.glob("consolidated.[0-9][0-9].pth")))
    paths = [folder / f"consolidated.{shard:02}.pth" for shard in range(max(count, 1))]
    for path in paths:
        if not path.exists():
            raise FatalError(f"{path} is missing")
    return paths


def _open(path: Path) -> dict[str, Tensor]:
    try:
        state = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError:
        raise FatalError(f"{path} holds more than tensors, and pickled code is not run") from None
    except (RuntimeError, OSError, EOFError) as error:
        reason = first_line(error).partition(". ")[0]
        raise FatalError(f"{path} is truncated or damaged: {reason}") from None
    if not isinstance(state, dict):
        raise FatalError(f"{path} does not hold named tensors")
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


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

    def to_config(self, vocab_size: int) -> ModelConfig:
        ffn_size = int(8 * self.dim // 3 * (self.ffn_dim_multiplier or 1))
        # params.json states neither the context nor the rotary factor: tell the release instead.
        trained_seq_len = {500_000.0: 8192, 1_000_000.0: 16_384}.get(self.rope_theta, 4096)
        rotary = Rope(rope_theta=self.rope_theta)
        if self.use_scaled_rope:
            is_small_llama_3_2 = (self.dim, self.n_layers) in ((2048, 16), (3072, 28))
            factor = 32 if is_small_llama_3_2 else 8
            rotary = Rope(rope_type="llama3", rope_theta=self.rope_theta, factor=factor)
            trained_seq_len = 131_072
        return ModelConfig(
            vocab_size=vocab_size,
            hidden_size=self.dim,
            ffn_size=-(-ffn_size // self.multiple_of) * self.multiple_of,
            num_layers=self.n_layers,
            num_heads=self.n_heads,
            num_kv_heads=self.n_kv_heads or self.n_heads,
            head_dim=self.dim // self.n_heads,
            norm_eps=self.norm_eps,
            rotary=rotary,
            trained_seq_len=trained_seq_len,
            windows=(None,) * self.n_layers,
        )
