"""Finds the tower in a GGUF mmproj file, by undoing what llama.cpp's converter has done.

The file keeps few of the preprocessor's values. The others are those of the published models.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from llama_serve.errors import FatalError
from llama_serve.files.gguf_header import StoredTensor
from llama_serve.files.towers import MODEL_TYPES, Mmproj, read_mmproj
from llama_serve.hf_worker.gguf import read_tensor
from llama_serve.hf_worker.vision.folder import OPTIONAL_PARTS
from llama_serve.hf_worker.vision.source import TowerSource

Readers = dict[str, Callable[[], Tensor]]

QWEN_MIN_ROWS, QWEN_MAX_ROWS = 64, 16_384  # for one image
SMOLVLM_CROPS = 4  # along an image's longer side
_FFN_DIRECTION = re.compile(r"(?<=\.ffn_)(up|down)")


class _Parts(NamedTuple):
    """A kind of tower's share of a TowerSource."""

    config: dict[str, Any]
    preprocessor: dict[str, Any]
    tensors: Readers


def open_mmproj(path: Path) -> TowerSource:
    mmproj = read_mmproj(path)
    config, preprocessor, tensors = _READERS[mmproj.projector](_File(mmproj))
    text = {"hidden_size": mmproj.width, "num_attention_heads": 1, "num_key_value_heads": 1}
    config |= {"model_type": MODEL_TYPES[mmproj.projector][0], "text_config": text}
    is_float32 = mmproj.header.metadata.get("general.file_type") == gguf.LlamaFileType.ALL_F32
    return TowerSource(path, config, preprocessor, tensors, is_float32)


class _File:
    def __init__(self, mmproj: Mmproj) -> None:
        self._path, self._metadata = mmproj.path, mmproj.header.metadata
        self.width, self.stored = mmproj.width, mmproj.tensors
        # Older files call an MLP's first matrix ffn_down, and its second ffn_up.
        if self.tensor("v.blk.0.ffn_up.weight").shape[-1] != self.value("embedding_length"):
            swap = partial(_FFN_DIRECTION.sub, lambda word: "up" if word[0] == "down" else "down")
            self.stored = {swap(name): tensor for name, tensor in self.stored.items()}

    def value(self, name: str, default: object = None) -> Any:
        if (value := self._metadata.get(f"clip.vision.{name}", default)) is None:
            raise FatalError(f"{self._path} is damaged: it lacks clip.vision.{name}")
        return value

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.stored:
            raise FatalError(f"{self._path} is damaged: it lacks the tensor {name}")
        return self.stored[name]

    def read(self, name: str) -> Tensor:
        return read_tensor(self.tensor(name), torch.float32)

    def vision_config(self) -> dict[str, Any]:
        return {
            "hidden_size": self.value("embedding_length"),
            "intermediate_size": self.tensor("v.blk.0.ffn_up.weight").shape[0],
            "num_hidden_layers": self.value("block_count"),
            "num_attention_heads": self.value("attention.head_count"),
            "patch_size": self.value("patch_size"),
        }

    def normalization(self) -> dict[str, Any]:
        return {name: self.value(name) for name in ("image_mean", "image_std")}

    def list_names(self) -> Iterator[tuple[str, str]]:
        """Yield each tensor's name, with every name from which the converter would make it."""
        num_blocks = min(self.value("block_count"), len(self.stored))
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, num_blocks).mapping
        originals: dict[str, list[str]] = {}
        for original, (_, module) in names.items():
            originals.setdefault(module, []).append(OPTIONAL_PARTS.sub("", original))
        for name in self.stored:
            module = name if name in originals else name.rpartition(".")[0]
            for original in originals.get(module, ()):
                yield name, original + name.removeprefix(module)

    def readers(self) -> Readers:
        """The tensors that the converter has only renamed. A tower takes the names that it has."""
        return {original: partial(self.read, name) for name, original in self.list_names()}


def _siglip_config(file: _File) -> dict[str, Any]:
    epsilon = file.value("attention.layer_norm_epsilon")
    return file.vision_config() | {
        "image_size": file.value("image_size"),
        "layer_norm_eps": epsilon,
    }


def _read_smolvlm(file: _File) -> _Parts:
    side, scale = file.value("image_size"), file.value("projector.scale_factor")
    sizes = {
        "size": {"longest_edge": file.value("preproc_image_size", SMOLVLM_CROPS * side)},
        "max_image_size": {"longest_edge": side},
    }
    config = {"vision_config": _siglip_config(file), "scale_factor": scale}
    return _Parts(config, file.normalization() | sizes, file.readers())


def _read_gemma3(file: _File) -> _Parts:
    side, pooling = file.value("image_size"), file.value("projector.scale_factor", 4)
    num_rows = (side // file.value("patch_size") // pooling) ** 2
    config = {"vision_config": _siglip_config(file), "mm_tokens_per_image": num_rows}
    projector: Readers = {
        "mm_input_projection_weight": lambda: file.read("mm.input_projection.weight"),
        "mm_soft_emb_norm.weight": lambda: file.read("mm.soft_emb_norm.weight") - 1,
    }
    tensors = file.readers() | {f"multi_modal_projector.{k}": v for k, v in projector.items()}
    return _Parts(config, file.normalization() | {"size": {"height": side, "width": side}}, tensors)


def _read_gemma4(file: _File) -> _Parts:
    def read_scalar(name: str) -> Tensor:
        return file.read(name).squeeze(0)

    def read_patch_matrix() -> Tensor:  # The file has it as a convolution's kernel.
        return file.read("v.patch_embd.weight").permute(0, 2, 3, 1).flatten(1)

    tensors: Readers = {}
    for name, original in file.list_names():
        original = original.replace("vision_model.model.", "vision_tower.encoder.")
        is_bound = name.endswith(("_min", "_max"))  # of a clipped linear layer
        tensors[original] = partial(read_scalar if is_bound else file.read, name)
        tensors[original.replace("_proj.weight", "_proj.linear.weight")] = tensors[original]
    tensors |= {
        "vision_tower.patch_embedder.input_proj.weight": read_patch_matrix,
        "vision_tower.patch_embedder.position_embedding_table": partial(
            file.read, "v.position_embd.weight"
        ),
    }
    (head_dim,) = file.tensor("v.blk.0.attn_k_norm.weight").shape
    pooling = {"pooling_kernel_size": file.value("projector.scale_factor", 3)}
    vision = {
        "head_dim": head_dim,
        "num_key_value_heads": file.tensor("v.blk.0.attn_k.weight").shape[0] // head_dim,
        "rms_norm_eps": file.value("attention.layer_norm_epsilon"),
        "position_embedding_size": file.tensor("v.position_embd.weight").shape[1],
        "use_clipped_linears": "v.blk.0.attn_k.input_max" in file.stored,
        "standardize": "v.std_scale" in file.stored,
    }
    config = {"vision_config": file.vision_config() | vision | pooling}
    return _Parts(config, {"patch_size": file.value("patch_size")} | pooling, tensors)


def _read_qwen(file: _File) -> _Parts:
    def read_patch_kernel() -> Tensor:  # The file has a 2D kernel for each of a video's two frames.
        return torch.stack([file.read(f"v.patch_embd.weight{end}") for end in ("", ".1")], dim=2)

    merger = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}
    tensors = file.readers() | {"visual.patch_embed.proj.weight": read_patch_kernel}
    for original, module in merger.items():
        for suffix in ("weight", "bias"):
            tensors[f"visual.merger.{original}.{suffix}"] = partial(file.read, f"{module}.{suffix}")
    patch, merge = file.value("patch_size"), file.value("spatial_merge_size", 2)
    vision = {
        "spatial_merge_size": merge,
        "num_position_embeddings": file.tensor("v.position_embd.weight").shape[0],
        "out_hidden_size": file.width,
    }
    row_pixels = (patch * merge) ** 2
    size = {
        "shortest_edge": file.value("image_min_pixels", QWEN_MIN_ROWS * row_pixels),
        "longest_edge": file.value("image_max_pixels", QWEN_MAX_ROWS * row_pixels),
    }
    preprocessor = file.normalization() | {"size": size, "patch_size": patch, "merge_size": merge}
    return _Parts({"vision_config": file.vision_config() | vision}, preprocessor, tensors)


_READERS = {
    "idefics3": _read_smolvlm,
    "qwen3vl_merger": _read_qwen,
    "gemma3": _read_gemma3,
    "gemma4v": _read_gemma4,
}
