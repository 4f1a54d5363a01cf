"""Hugging Face's layout: config.json beside safetensors or pytorch_model.bin files."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from llama_serve.errors import FatalError, UnsupportedModelError
from llama_serve.files.json import read_json
from llama_serve.quant.format import STORED_DTYPES
from llama_serve.weights.checkpoint import EMBEDDING, HEAD, Shape, StoredCheckpoint, index_of
from llama_serve.weights.experts import list_stacks
from llama_serve.weights.tensor_files import LazyTensor, open_tensor_file

# A decoder's tensors may be saved bare, under `model.`, or in a wrapper with a vision tower.
PREFIXES = re.compile(r"^((model|language_model)\.)*")
COMPARED_ROWS = 4096  # of the embedding and the head at a time


class HuggingFaceCheckpoint(StoredCheckpoint):
    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.config_values = read_json(folder / "config.json", dict[str, Any])
        self._open = cache(open_tensor_file)
        files = _find_files(folder, self.config_values.get("transformers_weights"))
        self._places = {_our_name(key): (file, key) for file in files for key in self._open(file)}

    def shape_of(self, name: str) -> Shape | None:
        return found[0].shape if (found := self._find(name)) else None

    def rename(self, renames: Mapping[str, str]) -> None:
        for old, new in renames.items():
            self._places = {
                f"{name}.".replace(f".{old}.", f".{new}.")[:-1]: place
                for name, place in self._places.items()
            }

    def ties_head(self, in_config: bool) -> bool:
        """As in transformers, a stored head that differs from the embedding overrules the config.

        Merging a PEFT adapter leaves such a folder. Where only the head is stored, it is both.
        """
        if not in_config or HEAD not in self._places:
            return in_config
        if self._places.setdefault(EMBEDDING, self._places[HEAD]) == self._places[HEAD]:
            return True
        head, embedding = self._tensor(HEAD), self._tensor(EMBEDDING)
        if head.shape != embedding.shape or len(head.shape) != 2:
            return False
        rows = range(head.shape[0])
        chunks = (index_of(rows[at : at + COMPARED_ROWS], None) for at in rows[::COMPARED_ROWS])
        return all(torch.equal(head.data[at].float(), embedding.data[at].float()) for at in chunks)

    def check(self, shapes: Mapping[str, Shape]) -> None:
        super().check(shapes)
        for name in shapes:
            if (found := self._find(name)) and (stored := found[0].type) not in STORED_DTYPES:
                raise UnsupportedModelError(f"{name} is {stored}; only BF16, F16 and F32 load")
        self.dtype = STORED_DTYPES[self._tensor(EMBEDDING).type]

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Tensor:
        found = self._find(name)
        assert found, name
        tensor, in_stack = found
        index: tuple[int | slice, ...] = index_of(rows, columns)
        if in_stack:
            expert, own_rows = in_stack
            index = (expert, *index_of(own_rows[index_of(rows, None)[0]], columns))
        part: Tensor = tensor.data[index]
        return part

    def unmap(self) -> None:
        self._open.cache_clear()

    def _tensor(self, name: str) -> LazyTensor:
        file, key = self._places[name]
        return self._open(file)[key]

    def _find(self, name: str) -> tuple[LazyTensor, tuple[int, range] | None] | None:
        """A tensor and, if its `data` is a stack of experts, its expert and rows there."""
        if name in self._places:
            return self._tensor(name), None
        for stacked in list_stacks(name):
            for stored in filter(
                self._places.__contains__, (stacked.module, f"{stacked.module}.weight")
            ):
                stack = self._tensor(stored)
                if rows := stacked.rows_in(stack.shape):
                    return stack._replace(shape=(len(rows), stack.shape[2])), (stacked.expert, rows)
        return None


def _our_name(key: str) -> str:
    name = PREFIXES.sub("", key)
    return name if name.startswith("lm_head.") else f"model.{name}"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def _find_files(folder: Path, named_in_config: object) -> list[Path]:
    """A folder may hold its weights in several forms. They are preferred as by transformers."""
    names = [named_in_config] if isinstance(named_in_config, str) else []
    names += ["model.safetensors", "model.safetensors.index.json"]
    names += ["pytorch_model.bin", "pytorch_model.bin.index.json"]
    if path := next((folder / name for name in names if (folder / name).exists()), None):
        if path.suffix != ".json":
            return [path]
        return [folder / name for name in sorted(set(read_json(path, _Index).weight_map.values()))]
    if files := sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors")):
        return files
    raise FatalError(f"{folder} has a config.json but no .safetensors or pytorch_model.bin file")
