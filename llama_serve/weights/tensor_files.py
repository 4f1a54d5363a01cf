"""Opens a file of named tensors, safetensors or torch's own, as views that are read on use."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from llama_serve.errors import FatalError, first_line
from llama_serve.quant.format import STORED_DTYPES
from llama_serve.weights.checkpoint import Shape


class LazyTensor(NamedTuple):
    shape: Shape
    type: str  # a key of STORED_DTYPES, or the file's own name for another type
    data: Any  # Indexing it with slices gives a tensor.


def open_tensor_file(path: Path) -> Mapping[str, LazyTensor]:
    if not path.exists():
        raise FatalError(f"{path} is missing")
    return _Safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)


class _Safetensors(Mapping[str, LazyTensor]):
    """Looks at a tensor only when asked: a file of thousands is opened anew for each layer."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise FatalError(f"{path} is truncated or damaged: {first_line(error)}") from None

    def __getitem__(self, name: str) -> LazyTensor:
        try:
            data = self._file.get_slice(name)
        except SafetensorError:
            raise KeyError(name) from None
        return LazyTensor(tuple(data.get_shape()), data.get_dtype(), data)

    def __iter__(self) -> Iterator[str]:
        yield from self._file.keys()

    def __len__(self) -> int:
        return len(self._file.keys())


def _open_pickle(path: Path) -> dict[str, LazyTensor]:
    """Only tensors are unpickled, so a file's code never runs."""
    try:
        # Files from before torch 1.6 are no zip archives, and cannot be mapped.
        state = torch.load(path, "cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
    except pickle.UnpicklingError:
        raise FatalError(f"{path} holds more than tensors, and pickled code is not run") from None
    except Exception as error:  # The unpickler meets damage with errors of every kind.
        reason = first_line(error).partition(". ")[0]
        raise FatalError(f"{path} is truncated or damaged: {reason}") from None
    if not isinstance(state, dict):
        raise FatalError(f"{path} does not hold named tensors")
    types = {dtype: name for name, dtype in STORED_DTYPES.items()}
    return {
        name: LazyTensor(
            tuple(value.shape), types.get(value.dtype, str(value.dtype)), value.detach()
        )
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    }
