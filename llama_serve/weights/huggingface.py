"""Hugging Face's layout: config.json beside safetensors or pytorch_model.bin files."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch

from llama_serve.errors import FatalError, UnsupportedModelError
from llama_serve.files.json import read_json
from llama_serve.quant.codecs.act_order import Padded
from llama_serve.quant.codecs.base import Codec, MissingScaleError, Module, Scheme
from llama_serve.quant.codecs.choose import choose_codec
from llama_serve.quant.format import STORED_DTYPES, Format, Weights
from llama_serve.quant.ngram_table import NgramTable, TableShape
from llama_serve.weights.checkpoint import (
    EMBEDDING,
    HEAD,
    Permutation,
    Shape,
    StoredCheckpoint,
    index_of,
)
from llama_serve.weights.quantized_matrices import Found, QuantizedMatrices
from llama_serve.weights.schemes import read_scheme
from llama_serve.weights.tensor_files import LazyTensor, is_mapped_by_tensor, open_tensor_file
from llama_serve.weights.views import ALL, View, list_stacks

# A decoder's tensors may be saved bare, under `model.`, or in a wrapper with a vision tower.
PREFIXES = re.compile(r"^((model|language_model|text_model)\.)*")
# What transformers once saved and now recomputes, a tied head, and MTP under its own prefix.
NEVER_USED = re.compile(r".*\.rotary_emb\.(original_)?inv_freq|lm_head\.weight|model\.mtp\..*")
WRAPPED = re.compile(r"(language|text)_model\.")
TEXT_HALF = re.compile(rf"{WRAPPED.pattern}|lm_head\.")
MTP = re.compile(r"(model\.)?mtp\.")
STACK = re.compile(r"\.experts\.(gate|up|gate_up|down)_proj$")  # It may lack the suffix .weight.
# How a quantized model would round its activations and its KV cache. Ours keep their precision.
ACTIVATION_SCALES = re.compile(
    r".*[._]((input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)|qscale_act)"
)
# Older quantizers stored these as zeros where a layer has none.
MAY_BE_ZEROS = ".bias", ".weight_zero_point"
HASH_CONSTANTS = "layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"
COMPARED_ROWS = 4096  # of the embedding and the head at a time


class HuggingFaceCheckpoint(StoredCheckpoint):
    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.config_values = read_json(folder / "config.json", dict[str, Any])
        self._open_files: dict[Path, Mapping[str, LazyTensor]] = {}
        files = find_weight_files(folder, self.config_values.get("transformers_weights"))
        places = [(file, key) for file in files for key in self._open(file)]
        if any(WRAPPED.search(key) for _, key in places):  # The rest is towers and adapters.
            places = [
                (file, key) for file, key in places if TEXT_HALF.search(key) or MTP.match(key)
            ]
        self._places = {_our_name(key): (file, key) for file, key in places}
        self._codecs: dict[tuple[str, bool], Codec | None] = {}
        self._quantized = QuantizedMatrices({})  # until `check`
        self.find_view = lambda name: None

    @cached_property
    def _scheme(self) -> Scheme | None:
        """It is read on first use, since a folder in an unknown scheme must still open."""
        return read_scheme(self.path, self.config_values)

    def shape_of(self, name: str) -> Shape | None:
        return tuple(map(len, found.spans)) if (found := self._find(name)) else None

    def rename(self, renames: Mapping[str, str]) -> None:
        for old, new in renames.items():
            self._places = {rename(name, old, new): at for name, at in self._places.items()}
        self._places = {STACK.sub(r"\g<0>.weight", name): at for name, at in self._places.items()}

    def ties_head(self, in_config: bool) -> bool:
        """As in transformers, a stored head that differs from the embedding overrules the config.

        Merging a PEFT adapter leaves such a folder. Where only the head is stored, it is both.
        """
        if self._codec(HEAD) or (self._codec(EMBEDDING) and HEAD in self._places):
            return False
        if not in_config or HEAD not in self._places:
            return in_config
        if self._places.setdefault(EMBEDDING, self._places[HEAD]) == self._places[HEAD]:
            return True
        head, embedding = self._tensor(HEAD), self._tensor(EMBEDDING)
        if head.shape != embedding.shape or len(head.shape) != 2:
            return False
        if not {head.type, embedding.type} <= STORED_DTYPES.keys():
            return False  # `check` then names the type.
        rows = range(head.shape[0])
        chunks = (index_of(rows[at : at + COMPARED_ROWS], None) for at in rows[::COMPARED_ROWS])
        return all(torch.equal(head.data[at].float(), embedding.data[at].float()) for at in chunks)

    def check(self, shapes: Mapping[str, Shape], skipped: Sequence[str] = ()) -> None:
        found = self._require(shapes)
        type = "BF16" if EMBEDDING in self._quantized else self._tensor(EMBEDDING).type
        self.dtype, self.quantization = STORED_DTYPES[type], self._quantized.label
        self._refuse_unused({name for each in found.values() for name in each.stored}, skipped)

    def require(self, shapes: Mapping[str, Shape]) -> None:
        self._require(shapes)

    def _require(self, shapes: Mapping[str, Shape]) -> dict[str, Found]:
        super().require(shapes)
        found = {name: each for name in shapes if (each := self._find(name))}
        for stored in dict.fromkeys(each.view.stored for each in found.values() if not each.codec):
            if (type := self._tensor(stored).type) not in STORED_DTYPES:
                raise UnsupportedModelError(
                    f"{stored} is {type}; only BF16, F16 and F32 load, or what the "
                    "quantization_config describes"
                )
        self._quantized = QuantizedMatrices(found)
        return found

    def _refuse_unused(self, used: set[str], skipped: Sequence[str]) -> None:
        has_mtp = self.config_values.get("num_nextn_predict_layers")
        num_layers = self.config_values.get("num_hidden_layers") if has_mtp else None
        for name in sorted(self._places.keys() - used):
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            is_mtp = num_layers and layer and int(layer[1]) >= num_layers
            if is_mtp or NEVER_USED.fullmatch(name) or name.startswith(tuple(skipped)):
                continue
            if not (self._scheme and self._is_quantizers_leftover(name)):
                key = self._places[name][1]
                raise UnsupportedModelError(f"the ranks would ignore its tensor {key}")

    def _is_quantizers_leftover(self, name: str) -> bool:
        if name.endswith(MAY_BE_ZEROS):
            tensor = self._tensor(name)
            return not (math.prod(tensor.shape) and tensor.raw.any())
        return bool(ACTIVATION_SCALES.fullmatch(name))

    def format_of(self, name: str) -> Format | None:
        return self._quantized.format_of(name)

    def permutation_of(self, name: str) -> Permutation | None:
        return self._quantized.permutation_of(name)

    def padding_of(self, name: str, columns: range) -> Padded | None:
        return self._quantized.padding_of(name, columns)

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weights:
        if name in self._quantized:
            return self._quantized.read(name, rows, columns)
        found = self._find(name)
        assert found, name
        view, index = found.view, index_of(rows, columns)
        stored = self._tensor(view.stored).data[ALL if view.member is None else view.member]
        spans = (slice(span.start, span.stop, span.step) for span in found.spans)
        whole = (stored.T if view.is_transposed else stored)[*spans]
        if permutation := self.permutation_of(name):  # of rows, since this tensor is dense
            return whole[:, *index[1:]][permutation.indices[index[0]]]
        return whole[index]

    def ngram_table(self, module: str, shape: TableShape) -> NgramTable:
        name = f"{module}.ngram_embedding"
        names = [f"{name}.weight"]
        if names[0] not in self._places:
            count = sum(stored.startswith(f"{name}.shard_") for stored in self._places)
            names = [f"{name}.shard_{index}.weight" for index in range(count or 1)]
        constants = [f"{module}.{constant}" for constant in HASH_CONSTANTS]
        if missing := [stored for stored in names + constants if stored not in self._places]:
            raise FatalError(
                f"{self.path} lacks the tensor {missing[0]}; is a weights file missing?"
            )
        if any(self._tensor(constant).type != "I64" for constant in constants):
            raise FatalError(f"{self.path}: the hash constants of {module} are not 64-bit integers")
        shards = [shard for shard in map(self._tensor, names) if math.prod(shard.shape)]
        if {len(shard.shape) for shard in shards} != {2}:
            raise FatalError(f"{self.path}: {name} is no table")
        scale = f"{name}.weight_scale"  # An FP8 table has one.
        table = NgramTable(
            shape,
            [shard.raw.reshape(shard.shape[0], -1) for shard in shards],
            " and ".join(sorted({shard.type for shard in shards})),
            *(self._tensor(constant).raw.view("<i8").tolist() for constant in constants),
        )
        if scale in self._places:
            if math.prod(self._tensor(scale).shape) != 1:
                raise UnsupportedModelError(f"{scale} has several values; only one scale loads")
            table = replace(table, scale=self._tensor(scale).data.item())
        table.check(f"{name} of {self.path}")
        return table

    def unmap(self) -> None:
        self._open_files = {p: f for p, f in self._open_files.items() if is_mapped_by_tensor(p)}

    def _open(self, path: Path) -> Mapping[str, LazyTensor]:
        if path not in self._open_files:
            self._open_files[path] = open_tensor_file(path)
        return self._open_files[path]

    def _tensor(self, name: str) -> LazyTensor:
        file, key = self._places[name]
        return self._open(file)[key]

    def _look_up(self, name: str) -> LazyTensor | None:
        return self._tensor(name) if name in self._places else None

    def _codec(self, name: str, is_transposed: bool = False) -> Codec | None:
        """Return the codec of a stored matrix or stack, or None unless it is quantized."""
        if name.endswith(".weight") and (name, is_transposed) not in self._codecs:
            module = Module(name.removesuffix(".weight"), self._look_up, is_transposed)
            try:
                self._codecs[name, is_transposed] = choose_codec(module, self._scheme)
            except MissingScaleError as error:
                raise MissingScaleError(f"{self.path} {error}") from None
        return self._codecs.get((name, is_transposed))

    def _stored_shape(self, name: str, is_transposed: bool = False) -> Shape | None:
        stored = self._codec(name, is_transposed) or self._look_up(name)
        return stored.shape if stored else None

    def _find(self, name: str) -> Found | None:
        if (shape := self._stored_shape(name)) is not None:
            return Found(View(name), [*map(range, shape)], self._codec(name))
        own = self.find_view(name)
        for view in [own] if own else list_stacks(name, self._stored_shape):
            is_transposed = view.is_transposed and view.member is not None
            if (codec := self._codec(view.stored, is_transposed)) and is_transposed:
                view = view._replace(is_transposed=False)  # A codec gives the outputs first.
            if spans := view.spans_in(self._stored_shape(view.stored, is_transposed) or ()):
                return Found(view, spans, codec)
        return None


def rename(name: str, old: str, new: str) -> str:
    """Apply one of `Family.renames`, which matches only whole dotted parts."""
    return f"{name}.".replace(f".{old}.", f".{new}.")[:-1]


def _our_name(key: str) -> str:
    name = PREFIXES.sub("", key)
    return name if name.startswith("lm_head.") else f"model.{name}"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def find_weight_files(folder: Path, named_in_config: object) -> list[Path]:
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
