"""Decides whether a model on the ranks gets a vision tower, and from which files."""

from pathlib import Path
from typing import Any

from llama_serve.config.settings import Settings
from llama_serve.engine.startup.placement import Placement
from llama_serve.files.json import read_json
from llama_serve.files.model_kind import read_model_type
from llama_serve.ipc.messages import TowerFiles
from llama_serve.weights.tensor_files import open_tensor_file

MODEL_TYPES = (
    *("idefics3", "smolvlm", "gemma3", "gemma4"),
    *("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"),
)


def find_tower(folder: Path, settings: Settings, placement: Placement) -> TowerFiles | None:
    if settings.no_mmproj or not placement.source or read_model_type(folder) not in MODEL_TYPES:
        return None
    config = read_json(folder / "config.json", dict[str, Any])
    names = (name for file in folder.glob("model*.safetensors") for name in open_tensor_file(file))
    # A fine-tune of the text half may keep the wrapper's config, and drop the tower's tensors.
    has_tensors = any("vision" in name or "visual." in name for name in names)
    return TowerFiles(str(folder)) if config.get("vision_config") and has_tensors else None
