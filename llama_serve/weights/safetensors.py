"""Hugging Face's layout: config.json beside one safetensors file or many."""

from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llama_serve.errors import FatalError, first_line
from llama_serve.files.json import read_json
from llama_serve.files.model_kind import FAMILIES
from llama_serve.quant.format import STORED_DTYPES
from llama_serve.weights.checkpoint import Checkpoint, check_tensors, index_of
from llama_serve.weights.config import EMBEDDING, QKV, ModelConfig, Size
from llama_serve.weights.rope import ROPE_TYPES, Rope

# What transformers assumes where a family's config.json is silent.
_DEFAULTS: dict[str, dict[str, object]] = {
    "mistral": {"sliding_window": 4096},
    "qwen2": {"sliding_window": 4096},
    "qwen3": {"sliding_window": 4096, "head_dim": 128},
}


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.config = read_config(folder / "config.json")
        self._open = cache(_open)
        self._paths = {name: path for path in _files(folder) for name in self._open(path).keys()}  # noqa: SIM118
        slices = {name: self._slice(name) for name in self._paths}
        check_tensors(folder, self.config, {n: tuple(s.get_shape()) for n, s in slices.items()})
        for name in self.config.tensor_shapes():
            if (stored := slices[name].get_dtype()) not in STORED_DTYPES:
                raise FatalError(f"{folder}: {name} is {stored}; only BF16, F16 and F32 load")
        self.dtype = STORED_DTYPES[slices[EMBEDDING].get_dtype()]

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Tensor:
        part: Tensor = self._slice(name)[index_of(rows, columns)]
        return part

    def unmap(self) -> None:
        self._open.cache_clear()

    def _slice(self, name: str) -> Any:
        return self._open(self._paths[name]).get_slice(name)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def _files(folder: Path) -> list[Path]:
    # Folders may hold the same weights twice, in different layouts; the index says which count.
    if (index := folder / "model.safetensors.index.json").exists():
        return [folder / name for name in sorted(set(read_json(index, _Index).weight_map.values()))]
    if files := sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors")):
        return files
    raise FatalError(f"{folder} has a config.json but no .safetensors file")


def _open(path: Path) -> Any:
    if not path.exists():
        raise FatalError(f"{path} is missing")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise FatalError(f"{path} is truncated or damaged: {first_line(error)}") from None


class _Config(msgspec.Struct, kw_only=True):
    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # transformers 5's name for the two above
    sliding_window: Size | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    def rotary(self) -> Rope:
        given = self.rope_scaling or self.rope_parameters or {}
        defaults = {
            "rope_type": given.get("type", "default"),
            "rope_theta": (self.rope_parameters or {}).get("rope_theta", self.rope_theta),
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        return msgspec.convert(defaults | {k: v for k, v in given.items() if v is not None}, Rope)

    def window(self, layer: int) -> int | None:
        if self.model_type == "mistral":
            return self.sliding_window
        if not self.use_sliding_window:
            return None
        if self.layer_types and layer < len(self.layer_types):
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return self.sliding_window if layer >= self.max_window_layers else None

    def biased(self) -> frozenset[str]:
        parts = set(QKV if self.model_type == "qwen2" else ())
        if self.attention_bias and self.model_type in ("llama", "qwen3"):
            parts |= {*QKV, "self_attn.o_proj"}
        if self.mlp_bias and self.model_type == "llama":
            parts |= {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}
        return frozenset(parts)


def read_config(path: Path) -> ModelConfig:
    values = read_json(path, dict[str, Any])
    family = str(values.get("model_type"))
    if family not in FAMILIES:
        raise FatalError(f"{path}: unknown architecture {family!r}; known: {', '.join(FAMILIES)}")
    if values.get("quantization_config"):
        raise FatalError(f"{path}: quantized checkpoints do not load; use the original weights")
    try:
        config = msgspec.convert(_DEFAULTS.get(family, {}) | values, _Config)
        rotary = config.rotary()
    except msgspec.ValidationError as error:
        raise FatalError(f"cannot read {path}: {error}") from None
    if config.hidden_act not in ("silu", "swish"):
        raise FatalError(f"{path}: unknown hidden_act {config.hidden_act!r}; known: silu")
    if rotary.rope_type not in ROPE_TYPES:
        known = ", ".join(ROPE_TYPES)
        raise FatalError(f"{path}: unknown rope_type {rotary.rope_type!r}; known: {known}")
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        ffn_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=config.head_dim or config.hidden_size // config.num_attention_heads,
        norm_eps=config.rms_norm_eps,
        rotary=rotary,
        trained_seq_len=rotary.stretch(config.max_position_embeddings),
        windows=tuple(config.window(layer) for layer in range(config.num_hidden_layers)),
        tied_embeddings=config.tie_word_embeddings,
        qk_norm=family == "qwen3",
        biased=config.biased(),
    )
