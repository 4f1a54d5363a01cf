"""What every reader offers: a config, and named tensors that are read a slice at a time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from llama_serve.errors import FatalError
from llama_serve.quant.format import FORMATS, Format, Weights
from llama_serve.weights.config import ModelConfig

FLOAT_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class Converted(NamedTuple):
    """How a file stores a matrix of a type that has no kernels. It is read in fp32."""

    type: str
    num_bytes: int


class Checkpoint(ABC):
    config: ModelConfig
    dtype: torch.dtype  # as stored, or bf16 for a quantized file
    quantization: str | None = None  # as people name it, such as "Q4_K_M"
    converted: Mapping[str, Converted] = {}

    @abstractmethod
    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weights:
        """Part of a tensor, perhaps a view of the file: copy what you keep.

        Names and layouts are Hugging Face's. Query and key rows are asked for in whole heads.
        A quantized matrix comes dense if `columns` does not begin and end at multiples of 32.
        """

    def format_of(self, name: str) -> Format | None:
        """That of `read(name)`, known without reading. None for a dense tensor."""
        return None

    def list_formats(self) -> list[str]:
        """The names of the quantized formats in use."""
        used = set(map(self.format_of, self.config.tensor_shapes()))
        return [name for name, format in FORMATS.items() if format in used]

    @abstractmethod
    def unmap(self) -> None:
        """Let go of the file pages read so far, which count as this process's memory."""


def index_of(rows: range | None, columns: range | None) -> tuple[slice, ...]:
    first = slice(None) if rows is None else slice(rows.start, rows.stop)
    return (first,) if columns is None else (first, slice(columns.start, columns.stop))


def check_tensors(folder: Path, config: ModelConfig, found: Mapping[str, tuple[int, ...]]) -> None:
    """Fail before loading if the files do not hold the model that the config describes."""
    if config.num_heads % config.num_kv_heads or config.head_dim % 2:
        raise FatalError(
            f"{folder} has an impossible shape: {config.num_heads} query heads and "
            f"{config.num_kv_heads} KV heads of size {config.head_dim}"
        )
    for name, shape in config.tensor_shapes().items():
        if name not in found:
            raise FatalError(f"{folder} lacks the tensor {name}; is a weights file missing?")
        if found[name] != shape:
            raise FatalError(
                f"{folder}: {name} has shape {list(found[name])} where the config implies "
                f"{list(shape)}; is a weights file missing, or the config another model's?"
            )
