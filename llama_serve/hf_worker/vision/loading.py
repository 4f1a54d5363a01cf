"""Builds the tower that a model's files describe, and gives it their tensors."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from transformers.initialization import no_init_weights

from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError
from llama_serve.files.towers import MODEL_TYPES
from llama_serve.hf_worker.loading import claim_device
from llama_serve.hf_worker.vision.folder import open_folder
from llama_serve.hf_worker.vision.gemma3 import Gemma3Tower
from llama_serve.hf_worker.vision.gemma4 import Gemma4Tower
from llama_serve.hf_worker.vision.mmproj import open_mmproj
from llama_serve.hf_worker.vision.qwen import QwenTower
from llama_serve.hf_worker.vision.smolvlm import SmolVlmTower
from llama_serve.hf_worker.vision.source import TowerSource
from llama_serve.hf_worker.vision.tower import Tower

log = logging.getLogger(__name__)

# By config.json's model_type.
TOWERS: dict[str, Callable[[Any, dict[str, Any], Settings], Tower]] = {
    **dict.fromkeys(MODEL_TYPES["idefics3"], SmolVlmTower),
    **dict.fromkeys(MODEL_TYPES["qwen3vl_merger"], QwenTower),
    **dict.fromkeys(MODEL_TYPES["gemma3"], Gemma3Tower),
    **dict.fromkeys(MODEL_TYPES["gemma4v"], Gemma4Tower),
}


def open_source(path: Path) -> TowerSource:
    return open_mmproj(path) if path.is_file() else open_folder(path)


def load_tower(source: TowerSource, settings: Settings) -> Tower:
    """The tower's tensors are copies, so that overwriting the files has no effect."""
    if (model_type := source.config.get("model_type")) not in TOWERS:
        raise FatalError(
            f"{source.path}: the vision tower of {model_type!r} is not supported; "
            f"those of {', '.join(TOWERS)} are"
        )
    config = transformers.AutoConfig.for_model(**source.config)
    with no_init_weights():
        tower = TOWERS[model_type](config, source.preprocessor, settings)
    if settings.mmproj_device != "auto":
        settings = replace(settings, device=settings.mmproj_device)
    device = claim_device(settings)
    if settings.dtype == "auto":
        dtype = torch.float32 if source.is_float32 else fast_dtype(device, tower.overflows_float16)
    else:
        dtype = getattr(torch, settings.dtype)
    if device.type == "cpu" and dtype not in (torch.float32, fast_dtype(device, False)):
        log.warning("--dtype %s may slow the vision tower on this CPU; try auto", settings.dtype)
    tensors = {
        name: _read(source, name, blank.shape).to(device, dtype, copy=True).contiguous()
        for name, blank in tower.state_dict().items()
    }
    tower.load_state_dict(tensors, assign=True)
    return tower.to(device).eval()  # RoPE's frequencies are in no file, and stay float32.


def fast_dtype(device: torch.device, overflows_float16: bool) -> torch.dtype:
    """A tower is bound by arithmetic, and emulated bfloat16 is slower than float32."""
    if device.type == "cpu":
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    if torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.bfloat16
    return torch.float32 if overflows_float16 else torch.float16


def _read(source: TowerSource, name: str, shape: torch.Size) -> torch.Tensor:
    if name not in source.tensors:
        raise FatalError(f"{source.path} lacks the vision tower's tensor {name}")
    if (tensor := source.tensors[name]()).shape != shape:
        raise FatalError(
            f"{source.path}: the tensor {name} has the shape {list(tensor.shape)}, but the config "
            f"implies {list(shape)}"
        )
    return tensor
