"""What every reader offers: named tensors that are read a slice at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import torch

from llama_serve.errors import FatalError
from llama_serve.quant.codecs.act_order import Padded
from llama_serve.quant.format import Format, Weights
from llama_serve.quant.ngram_table import NgramTable, TableShape
from llama_serve.weights.views import View

FLOAT_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
MAX_LAYERS = 4096

Shape = tuple[int, ...]
ConfigValues = Mapping[str, Any]  # as in Hugging Face's config.json
Size = Annotated[int, msgspec.Meta(ge=1)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class Converted(NamedTuple):
    """How a file stores a matrix of a type that has no kernels, and that is widened on reading."""

    type: str
    num_bytes: int


class Permutation(NamedTuple):
    """A tensor is read as `stored.index_select(dim, indices)`."""

    dim: int
    indices: torch.Tensor


class Checkpoint(ABC):
    """Tensors under Hugging Face's names and in its layouts, whatever their source."""

    dtype: torch.dtype  # as stored, or bf16 for a quantized file
    quantization: str | None = None  # as people name it, such as "Q4_K_M"
    row_unit = 1  # A reader that reorders the rows within each head is asked for whole heads.

    @abstractmethod
    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weights:
        """Part of a tensor, perhaps a view of the file: copy what you keep.

        A quantized matrix comes dense if `columns` does not begin and end at multiples of 32.
        """

    def format_of(self, name: str) -> Format | None:
        """The format that `read(name)` gives, known without reading. None for a dense tensor."""
        return None

    def permutation_of(self, name: str) -> Permutation | None:
        """How `read` renumbers an MLP's units for act-order. An adapter must follow suit."""
        return None

    def padding_of(self, name: str, columns: range) -> Padded | None:
        """The form of these columns under act-order, if it is not what `format_of` implies."""
        return None

    def conversion_of(self, name: str) -> Converted | None:
        """None for a tensor that is read as it is stored."""
        return None

    def ngram_table(self, module: str, shape: TableShape) -> NgramTable:
        """Map an n-gram table and read its hash's constants. Raises FatalError if they misfit."""
        raise FatalError(f"this kind of checkpoint has no n-gram table for {module}")

    def has_bias(self, projection: str, in_config: bool) -> bool:
        """Whether to load a projection's bias. Only a GGUF file overrules its config."""
        return in_config

    @abstractmethod
    def unmap(self) -> None:
        """Let go of the file pages read so far, which count as this process's memory."""


class WrappingCheckpoint(Checkpoint):
    """A layer over another checkpoint. A subclass defines `read` and `format_of`."""

    def __init__(self, source: Checkpoint) -> None:
        self.dtype, self.row_unit = source.dtype, source.row_unit
        self.quantization = source.quantization
        self._source = source

    def permutation_of(self, name: str) -> Permutation | None:
        return self._source.permutation_of(name)

    def padding_of(self, name: str, columns: range) -> Padded | None:
        return self._source.padding_of(name, columns)

    def conversion_of(self, name: str) -> Converted | None:
        return self._source.conversion_of(name)

    def ngram_table(self, module: str, shape: TableShape) -> NgramTable:
        return self._source.ngram_table(module, shape)

    def has_bias(self, projection: str, in_config: bool) -> bool:
        return self._source.has_bias(projection, in_config)

    def unmap(self) -> None:
        self._source.unmap()


class StoredCheckpoint(Checkpoint):
    """A checkpoint in files. Opening one reads its headers, and no weights."""

    path: Path
    config_values: ConfigValues
    find_view: Callable[[str], View | None]  # as `Family.find_view`, for this model's config

    @abstractmethod
    def shape_of(self, name: str) -> Shape | None:
        """None if the files lack that tensor."""

    def rename(self, renames: Mapping[str, str]) -> None:
        """Apply a `Family.renames` to the stored names, if those are Hugging Face's."""

    def ties_head(self, in_config: bool) -> bool:
        """Whether the embedding serves as the head too."""
        return in_config

    def check(self, shapes: Mapping[str, Shape], skipped: Sequence[str] = ()) -> None:
        """Fail before loading unless the files hold these tensors, which the config implies.

        A reader may refuse other tensors too, since they mean maths that the family lacks. It lets
        pass vision towers, layers for multi-token prediction (MTP), and the `skipped` prefixes.
        """
        self.require(shapes)

    def require(self, shapes: Mapping[str, Shape]) -> None:
        """As `check`, for a part of a model: other tensors are no fault. Only these may be read."""
        for name, shape in shapes.items():
            if (found := self.shape_of(name)) is None:
                raise FatalError(f"{self.path} lacks the tensor {name}; is a weights file missing?")
            if squeeze(found) != squeeze(shape):
                raise FatalError(
                    f"{self.path}: {name} has shape {list(found)} where the config implies "
                    f"{list(shape)}; is a weights file missing, or the config another model's?"
                )


def squeeze(shape: Shape) -> Shape:
    """Without its dimensions of size 1, which GGUF files drop."""
    return tuple(size for size in shape if size != 1)


def index_of(rows: range | None, columns: range | None) -> tuple[slice, ...]:
    first = slice(None) if rows is None else slice(rows.start, rows.stop)
    return (first,) if columns is None else (first, slice(columns.start, columns.stop))


def pairs_to_halves(rows: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Reorder heads whose RoPE turns dimensions 2i and 2i + 1 together. Ours turns i, i + half."""
    pairs: torch.Tensor = rows.unflatten(0, (-1, head_dim // 2, 2))
    return pairs.transpose(1, 2).flatten(0, 2)
