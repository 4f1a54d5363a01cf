"""llama.cpp's layout: one GGUF file or several, with the config in the first one's header."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from llama_serve.errors import FatalError
from llama_serve.files.gguf_header import Header, StoredTensor
from llama_serve.quant.format import (
    STORED_DTYPES,
    Format,
    Quantized,
    Weights,
    by_rows,
    enclosing,
)
from llama_serve.quant.ggml import WIDENED, block_shape, can_decode, decode, find_format
from llama_serve.quant.ngram_table import NgramTable, TableShape
from llama_serve.weights.checkpoint import (
    EMBEDDING,
    HEAD,
    Converted,
    Shape,
    StoredCheckpoint,
    pairs_to_halves,
)
from llama_serve.weights.gguf_config import ROPE_TENSORS, GgufMapping, read_config_values
from llama_serve.weights.views import list_stacks, parse_expert

LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
# Qwen's MTP head is stored as the layer after the last. Its other modules keep the prefix `mtp.`.
MTP = re.compile(r"model\.(mtp\.layers\.0\.|(?=mtp\.))")
# The converter can fuse these in any mixture of experts. The gguf package knows that only of some.
FUSED = {"mlp.experts.gate_up_proj": "ffn_gate_up_exps"}
NGRAM_TABLE = "per_layer_token_embd.weight"
HASH_CONSTANTS = "layer_multipliers", "head_vocab_sizes", "head_offsets"
KV_SCALES = ".k_scale", ".v_scale"  # for an FP8 KV cache
PERMUTED = re.compile(r"\.[qk]_(proj|norm)\.")


class GgufCheckpoint(StoredCheckpoint):
    def __init__(self, path: Path, header: Header, mapping: GgufMapping) -> None:
        self.path = path
        self._mapping = mapping
        self._tensors = header.tensors
        self._metadata = header.metadata
        for name, tensor in header.tensors.items():
            if not can_decode(tensor.type):
                raise FatalError(f"{path}: {name} is {tensor.type}, which cannot be decoded")
        rope_factors = {
            value: _read_vector(header.tensors[name]).tolist()
            for name, value in ROPE_TENSORS.items()
            if name in header.tensors
        }
        self.config_values = values = read_config_values(header, mapping, rope_factors)
        for field, name in mapping.switches.items():
            values[field] = self.shape_of(f"model.layers.0.{name}") is not None
        if embedding := self.shape_of(EMBEDDING):
            values["vocab_size"] = embedding[0]
        num_layers = values["num_hidden_layers"]
        self._mtp_layers = range(num_layers, num_layers + values["num_nextn_predict_layers"])
        self.row_unit = values["head_dim"] if mapping.permutes_qk else 1

        # Routers are F32 whatever the file's type, so they do not count. Stacks of experts do.
        matrices = (t for name, t in header.tensors.items() if "ffn_gate_inp" not in name)
        types = Counter(t.type for t in matrices if len(t.shape) > 1)
        is_dense = types.keys() <= STORED_DTYPES.keys()
        usual_type = max(types, key=types.__getitem__, default="F32")
        self.dtype = STORED_DTYPES[usual_type] if is_dense else torch.bfloat16
        self.quantization = None if is_dense else _name_mixture(header.metadata) or usual_type

    def shape_of(self, name: str) -> Shape | None:
        return found[1].shape if (found := self._find(name)) else None

    def ties_head(self, in_config: bool) -> bool:
        return self.shape_of(HEAD) is None

    def has_bias(self, projection: str, in_config: bool) -> bool:
        """No key states it. The first layer's tensors tell, and the other layers must agree."""
        in_first_layer = LAYER.sub(r"model.layers.0.\2", projection)
        return self.shape_of(f"{in_first_layer}.bias") is not None

    def check(self, shapes: Mapping[str, Shape], skipped: Sequence[str] = ()) -> None:
        """A layout that we lack has both unused and missing tensors. The unused say more of it."""
        stored = {found[0] for found in map(self._find, shapes) if found} | {*ROPE_TENSORS}
        for name in [*stored]:  # Only 4-bit arithmetic would need the inputs' scale.
            if name in self._tensors and self._tensors[name].type == "NVFP4":
                stored |= {_name_scale(name), _name_scale(name, "input_scale")}
        if self._metadata.get(f"{self._mapping.architecture}.ple.layers"):
            stored.add(NGRAM_TABLE)
        prefixes = *map(self._stored_name, skipped), *(f"blk.{n}." for n in self._mtp_layers)
        for name in self._tensors:
            if not (name in stored or name.startswith(prefixes) or name.endswith(KV_SCALES)):
                raise FatalError(
                    f"{self.path} has the tensor {name}, which our decoder would ignore"
                )
        super().check(shapes)

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weights:
        tensor = self._tensor(name)
        rows = rows or range(tensor.shape[0])
        is_permuted = self._mapping.permutes_qk and PERMUTED.search(name)
        head_dim = self.row_unit if is_permuted else None
        if len(tensor.shape) == 1:
            vector = _read_vector(tensor)[rows.start : rows.stop]
            if name.endswith(self._mapping.shifted_norms):
                vector = vector.float() - 1
            if decoder := self._mapping.decoders.get(name.rpartition(".")[2]):
                vector = decoder(vector.float())
            return pairs_to_halves(vector, head_dim) if head_dim else vector
        columns = columns or range(tensor.shape[1])
        scale = self._read_scale(name) if tensor.type == "NVFP4" else 1.0
        read_rows = partial(_read_rows, tensor, columns=columns, head_dim=head_dim, scale=scale)
        if tensor.type in STORED_DTYPES:
            return read_rows(rows)
        return by_rows(read_rows, rows, len(columns), self.row_unit)

    def format_of(self, name: str) -> Format | None:
        tensor = self._tensor(name)
        return find_format(tensor.type) if len(tensor.shape) == 2 else None

    def conversion_of(self, name: str) -> Converted | None:
        tensor = self._tensor(name)
        if len(tensor.shape) == 1 or tensor.type not in WIDENED:
            return None
        return Converted(tensor.type, tensor.num_bytes)

    def ngram_table(self, module: str, shape: TableShape) -> NgramTable:
        tensor = self._tensors.get(NGRAM_TABLE)
        if not tensor or len(tensor.shape) != 2:
            raise FatalError(f"{self.path} lacks the n-gram table {NGRAM_TABLE}")
        keys = (f"{self._mapping.architecture}.ple.{key}" for key in HASH_CONSTANTS)
        constants = [msgspec.convert(self._metadata.get(key, []), list[int]) for key in keys]
        size = tensor.shape[0], tensor.num_bytes // tensor.shape[0]
        rows = np.memmap(tensor.path, np.uint8, "r", tensor.start, size)
        table = NgramTable(shape, [rows], tensor.type, constants[0], constants[1], constants[2])
        table.check(f"{NGRAM_TABLE} of {self.path}")
        return table

    def unmap(self) -> None:
        """Each slice is mapped by itself, and only for as long as something refers to it."""

    def _read_scale(self, name: str) -> float:
        """Return the scale of a whole NVFP4 matrix. A stack of experts has one for each."""
        found, expert = self._find(name), parse_expert(name)
        if not (found and (stored := self._tensors.get(_name_scale(found[0])))):
            return 1.0
        if _name_scale(found[0]).split(".", 2)[-1] in self._mapping.names.values():
            return 1.0  # Gemma 4's router applies it, since it holds the experts' own factors too.
        scales, stack = _read_vector(stored).tolist(), self._tensors[found[0]].shape
        if len(scales) not in (1, stack[0] if expert else 1):
            raise FatalError(f"{self.path}: {_name_scale(found[0])} has {len(scales)} values")
        return float(scales[expert[1] % len(scales) if expert else 0])

    def _tensor(self, name: str) -> StoredTensor:
        found = self._find(name)
        assert found, name
        return found[1]

    def _find(self, name: str) -> tuple[str, StoredTensor] | None:
        """The stored tensor's name, and its bytes, which may be a part of a stack."""
        for view in list_stacks(name, self.shape_of):
            stack = self._tensors.get(stored := self._stored_name(view.stored))
            if stack and view.member is not None and (spans := view.spans_in(stack.shape)):
                num_members, num_rows = stack.shape[:2]
                row_bytes = stack.num_bytes // (num_members * num_rows)
                start = stack.start + (view.member * num_rows + spans[0].start) * row_bytes
                shape, size = tuple(map(len, spans)), len(spans[0]) * row_bytes
                return stored, replace(stack, start=start, num_bytes=size, shape=shape)
        tensor = self._tensors.get(stored := self._stored_name(name))
        return (stored, tensor) if tensor else None

    def _stored_name(self, name: str) -> str:
        """llama.cpp's name for a tensor. One that it has no name for keeps Hugging Face's."""
        known, own = _module_names(self._mapping.architecture), {**FUSED, **self._mapping.names}
        name = name.replace("correction_bias", "correction.bias")
        name = MTP.sub(lambda _: f"model.layers.{self.config_values['num_hidden_layers']}.", name)
        if not (match := LAYER.fullmatch(name)):
            module, _, suffix = name.rpartition(".")
            return f"{own.get(module) or known.get(module, module)}.{suffix}"
        layer, tensor = match.groups()
        part, _, suffix = tensor.rpartition(".")
        stored = own.get(part) or known.get(f"model.layers.0.{part}", part).removeprefix("blk.0.")
        return f"blk.{layer}.{own.get(tensor) or f'{stored}.{suffix}'}"


@cache
def _module_names(architecture: str) -> dict[str, str]:
    """The gguf package's names for the modules of a model of one layer, by Hugging Face's.

    An architecture that is newer than the package gets Llama's.
    """
    import gguf  # Slow to import, and only GGUF files need it.

    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(numbers.get(architecture, numbers["llama"]), 1).mapping
    return {module: stored for module, (_, stored) in table.items()}


def _name_scale(weight: str, suffix: str = "scale") -> str:
    return f"{weight.removesuffix('.weight')}.{suffix}"


def _read_rows(
    tensor: StoredTensor, rows: range, columns: range, head_dim: int | None = None, scale: float = 1
) -> Weights:
    """With `head_dim`, the rows are heads that rotate neighbouring pairs."""
    block_size, block_bytes = block_shape(tensor.type)
    row_bytes = tensor.shape[-1] // block_size * block_bytes
    start = tensor.start + rows.start * row_bytes
    path = str(tensor.path)  # Given a Path, numpy would resolve it for each tensor.
    data = torch.from_numpy(np.memmap(path, np.uint8, "c", start, (len(rows), row_bytes)))
    whole = enclosing(columns, block_size)
    data = data.unflatten(1, (-1, block_bytes))
    data = data[:, whole.start // block_size : whole.stop // block_size].flatten(1)
    data = pairs_to_halves(data, head_dim) if head_dim else data
    part = decode(data.numpy(), tensor.type, whole.start, scale)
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
