"""From what --model says to a folder on disk, downloading it if need be."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from llama_serve.errors import FatalError, first_line
from llama_serve.layout import has_metas_layout
from llama_serve.weights.checkpoint import Checkpoint
from llama_serve.weights.huggingface import SafetensorsCheckpoint
from llama_serve.weights.meta import MetaCheckpoint
from llama_serve.weights.quantizing import QuantizingCheckpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Under the working directory, and in the checkout, for a launch.sh that is run from elsewhere.
SHELVES = (Path("checkpoints"), Path(__file__).parents[2] / "checkpoints")
DOWNLOADS = ["*.json", "*.jinja", "model*.safetensors", "consolidated.*.pth", "tokenizer.model"]


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as clients see it
    folder: Path


def locate(model: str | None) -> ModelFiles:
    model = model or _default_model()
    for path in (Path(model).expanduser(), *(shelf / model for shelf in SHELVES)):
        if path.is_dir():
            return ModelFiles(path.absolute().name, path.absolute())
        if path.exists():
            raise FatalError(f"{path} is a file; give the folder that holds the model")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and not Path(model).parent.is_dir():
        return ModelFiles(model, _download(model))
    raise FatalError(f"{model} is not a folder, a name under checkpoints/ or a Hugging Face id")


def open_checkpoint(
    folder: Path, quantize: str | None = None, device: torch.device | None = None
) -> Checkpoint:
    """Read the config and check the files against it, without reading any weights."""
    checkpoint = _open(folder)
    return QuantizingCheckpoint(checkpoint, quantize, device) if quantize else checkpoint


def _open(folder: Path) -> Checkpoint:
    if has_metas_layout(folder):
        return MetaCheckpoint(folder)
    if (folder / "config.json").exists():
        return SafetensorsCheckpoint(folder)
    state = "has neither config.json nor params.json" if any(folder.glob("*")) else "is empty"
    raise FatalError(f"{folder} is not a model: it {state}")


def _default_model() -> str:
    for shelf in SHELVES:
        folders = sorted(p for p in shelf.glob("[!.]*") if p.is_dir())
        if len(folders) == 1:
            return str(folders[0])
    return DEFAULT_MODEL


def _download(repo: str) -> Path:
    from huggingface_hub import snapshot_download  # Slow to import, and often not needed.

    def fetch(local_files_only: bool) -> Path:
        return Path(
            snapshot_download(
                repo,
                allow_patterns=DOWNLOADS,
                ignore_patterns=["*/*"],  # such as original/, the same weights in Meta's layout
                local_files_only=local_files_only,
            )
        )

    # A whole copy in the cache starts with no network; a part of one is completed.
    with suppress(OSError, ValueError, FatalError):
        folder = fetch(local_files_only=True)
        open_checkpoint(folder)
        has_settings = has_metas_layout(folder) or (folder / "tokenizer_config.json").exists()
        if has_settings and any(folder.glob("tokenizer.*")):
            return folder
    try:
        return fetch(local_files_only=False)
    except Exception as error:  # The hub's errors come from several libraries.
        raise FatalError(
            f"{repo} is not a folder, and Hugging Face did not deliver it (a gated model needs "
            f"HF_TOKEN): {first_line(error)}"
        ) from None
