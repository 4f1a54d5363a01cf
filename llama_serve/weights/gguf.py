"""llama.cpp's layout: one GGUF file or several, with the config in the first one's header."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from llama_serve.errors import FatalError
from llama_serve.files.gguf_header import StoredTensor, read_header
from llama_serve.quant.format import (
    FORMATS,
    STORED_DTYPES,
    Format,
    Quantized,
    Weights,
    by_rows,
    enclosing,
)
from llama_serve.quant.ggml import block_shape, can_decode, decode
from llama_serve.weights.checkpoint import Checkpoint, Converted, check_tensors
from llama_serve.weights.config import EMBEDDING, HEAD, QKV, ModelConfig, Size
from llama_serve.weights.rope import Positive, Rope, pairs_to_halves

ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral's files say llama.
MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
# The biases that the decoder can add. Projections that share a product have one each or none.
BIASED = (QKV, {"self_attn.o_proj"}, {"mlp.gate_proj", "mlp.up_proj"}, {"mlp.down_proj"})
ROTARY_DIVISORS = "rope_freqs.weight"


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        header = read_header(path)
        keys = _read_keys(path, header.metadata)
        for name, tensor in header.tensors.items():
            if not can_decode(tensor.type):
                raise FatalError(f"{path}: {name} is {tensor.type}, which cannot be decoded")
        self._tensors = {_our_name(name): tensor for name, tensor in header.tensors.items()}
        self._rotates_pairs = keys.architecture == "llama"
        self.config = keys.to_config(self._tensors)

        shapes = self.config.tensor_shapes()
        for name in header.tensors:
            if _our_name(name) not in shapes and name != ROTARY_DIVISORS:
                raise FatalError(f"{path} has the tensor {name}, which our decoder would ignore")
        found = {name: tensor.shape for name, tensor in self._tensors.items()}
        check_tensors(path, self.config, found)
        if found.get(ROTARY_DIVISORS) not in (None, (self.config.head_dim // 2,)):
            raise FatalError(f"{path}: {ROTARY_DIVISORS} does not fit the size of its heads")

        matrices = {name: t for name, t in self._tensors.items() if len(t.shape) == 2}
        types = Counter(tensor.type for tensor in matrices.values())
        is_dense = types.keys() <= STORED_DTYPES.keys()
        usual_type = types.most_common(1)[0][0]
        self.dtype = STORED_DTYPES[usual_type] if is_dense else torch.bfloat16
        self.quantization = None if is_dense else _name_mixture(header.metadata) or usual_type
        self.converted = {
            name: Converted(tensor.type, tensor.num_bytes)
            for name, tensor in matrices.items()
            if tensor.type not in STORED_DTYPES and tensor.type not in FORMATS
        }

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weights:
        tensor = self._tensors[name]
        rows = rows or range(tensor.shape[0])
        is_paired = self._rotates_pairs and (".q_proj." in name or ".k_proj." in name)
        head_dim = self.config.head_dim if is_paired else None
        if len(tensor.shape) == 1:
            vector = _read_vector(tensor)[rows.start : rows.stop]
            return pairs_to_halves(vector, head_dim) if head_dim else vector
        columns = columns or range(tensor.shape[1])
        read_rows = partial(_read_rows, tensor, columns=columns, head_dim=head_dim)
        if tensor.type in STORED_DTYPES:
            return read_rows(rows)
        return by_rows(read_rows, rows, len(columns), self.config.head_dim)

    def format_of(self, name: str) -> Format | None:
        tensor = self._tensors[name]
        return FORMATS.get(tensor.type) if len(tensor.shape) == 2 else None

    def unmap(self) -> None:
        """Each slice is mapped by itself, and only for as long as something refers to it."""


def _read_rows(
    tensor: StoredTensor, rows: range, columns: range, head_dim: int | None = None
) -> Weights:
    """With `head_dim`, the rows are heads that rotate neighbouring pairs."""
    block_size, block_bytes = block_shape(tensor.type)
    row_bytes = tensor.shape[-1] // block_size * block_bytes
    start = tensor.start + rows.start * row_bytes
    data = torch.from_numpy(np.memmap(tensor.path, np.uint8, "c", start, (len(rows), row_bytes)))
    whole = enclosing(columns, block_size)
    data = data.unflatten(1, (-1, block_bytes))
    data = data[:, whole.start // block_size : whole.stop // block_size].flatten(1)
    part = decode((pairs_to_halves(data, head_dim) if head_dim else data).numpy(), tensor.type)
    if isinstance(part, Quantized):
        return part.columns(columns, first=whole.start)
    return part[:, columns.start - whole.start : columns.stop - whole.start]


def _read_vector(tensor: StoredTensor) -> Tensor:
    row = _read_rows(tensor, range(1), range(tensor.shape[-1]))
    return (row.dequantize() if isinstance(row, Quantized) else row)[0]


def _name_mixture(metadata: dict[str, Any]) -> str | None:
    import gguf  # Slow to import, and often not needed.

    number = metadata.get("general.file_type")
    return next((t.name.removeprefix("MOSTLY_") for t in gguf.LlamaFileType if t == number), None)


def _our_name(name: str) -> str:
    return ".".join(MODULES.get(word, word) for word in name.split("."))


def _key(name: str, default: Any = msgspec.NODEFAULT) -> Any:
    return msgspec.field(name=name, default=default)


class _Keys(msgspec.Struct, kw_only=True):
    """The metadata under an architecture's prefix, with llama.cpp's defaults."""

    architecture: str
    context_length: Size
    embedding_length: Size
    feed_forward_length: Size
    block_count: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    num_heads: Size = _key("attention.head_count")
    num_kv_heads: Size | None = _key("attention.head_count_kv", None)
    key_length: Size | None = _key("attention.key_length", None)
    norm_eps: float = _key("attention.layer_norm_rms_epsilon")
    rotated: Size | None = _key("rope.dimension_count", None)
    rope_theta: Positive = _key("rope.freq_base", 10_000.0)
    scaling: str = _key("rope.scaling.type", "linear")
    factor: float = _key("rope.scaling.factor", 0.0)
    older_factor: float = _key("rope.scale_linear", 0.0)
    original_length: int = _key("rope.scaling.original_context_length", 0)

    @property
    def head_dim(self) -> int:
        return self.key_length or self.embedding_length // self.num_heads

    def to_config(self, tensors: dict[str, StoredTensor]) -> ModelConfig:
        factor = self.factor or self.older_factor or 1.0
        divisors = tensors.get(ROTARY_DIVISORS)
        rotary = Rope(
            rope_type="default" if self.scaling == "none" or factor == 1 else self.scaling,
            rope_theta=self.rope_theta,
            factor=factor,
            original_max_position_embeddings=self.original_length or self.context_length,
            divisors=tuple(_read_vector(divisors).tolist()) if divisors else (),
        )
        biased = (
            parts
            for parts in BIASED
            if any(f"model.layers.0.{part}.bias" in tensors for part in parts)
        )
        return ModelConfig(
            vocab_size=tensors[EMBEDDING].shape[0] if EMBEDDING in tensors else 0,
            hidden_size=self.embedding_length,
            ffn_size=self.feed_forward_length,
            num_layers=self.block_count,
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads or self.num_heads,
            head_dim=self.head_dim,
            norm_eps=self.norm_eps,
            rotary=rotary,
            trained_seq_len=rotary.stretch(self.context_length),
            windows=(None,) * self.block_count,  # llama.cpp has none for these architectures.
            tied_embeddings=HEAD not in tensors,
            qk_norm=self.architecture == "qwen3",
            biased=frozenset().union(*biased),
        )


def _read_keys(path: Path, metadata: dict[str, Any]) -> _Keys:
    """Refuses what we would compute wrongly, where the tensors would not give it away."""
    architecture = metadata.get("general.architecture")
    if (kind := metadata.get("general.type", "model")) != "model":
        raise FatalError(f"{path} is not a whole model: its general.type is {kind!r}")
    if architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise FatalError(f"{path}: unknown architecture {architecture!r}; known: {known}")
    values = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    try:
        keys = msgspec.convert(values | {"architecture": architecture}, _Keys)
    except msgspec.ValidationError as error:
        raise FatalError(f"cannot read {path}: {error}") from None
    unsupported = {
        "a mixture of experts": values.get("expert_count"),
        "attention that is not causal": values.get("attention.causal") is False,
        "a partial rotary embedding": keys.rotated not in (None, keys.head_dim),
        f"rotary scaling {keys.scaling!r}": keys.scaling not in ("none", "linear", "yarn"),
        "a rotary attention factor": values.get("rope.scaling.attn_factor", 1) != 1,
        "Hadamard-rotated weights": "prism.hadamard.version" in values,
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise FatalError(f"{path} uses {feature}, which is not supported")
    return keys
