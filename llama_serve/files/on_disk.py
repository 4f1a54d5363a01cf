"""Finds models that are on this machine's disk: by name, and in --models_dir."""

import logging
from dataclasses import dataclass
from pathlib import Path

from llama_serve.errors import FatalError
from llama_serve.files.gguf_header import parts_of
from llama_serve.files.gguf_names import models_among, name_of
from llama_serve.files.layout import has_plain_weights
from llama_serve.files.peft_config import is_adapter

# In the working directory, then in the checkout, since launch.sh may be run from elsewhere.
SEARCH_DIRS = (Path("checkpoints"), Path(__file__).parents[2] / "checkpoints")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as clients see it
    folder: Path  # or the first GGUF file
    adapter_folder: str | None = None  # of the LoRA adapter that named this model as its base
    repo_id: str | None = None  # if it came from the Hugging Face Hub


def find_on_disk(model: str) -> ModelFiles | None:
    """Resolve a path or a name under checkpoints/. Return None if `model` is neither."""
    candidates = (
        directory / name for directory in SEARCH_DIRS for name in (model, f"{model}.gguf")
    )
    for path in (Path(model).expanduser(), *candidates):
        if path.is_dir():
            return ModelFiles(path.absolute().name, model_in(path.absolute()))
        if path.suffix in (".json", ".model", ".pth", ".safetensors") and path.exists():
            raise FatalError(f"{path} is a file; give the folder that holds the model")
        if path.exists():
            return ModelFiles(name_of(path), parts_of(path.absolute())[0])
    return None


def model_in(folder: Path) -> Path:
    """Return the folder itself, or the first file of its one GGUF model."""
    models = (
        []
        if has_plain_weights(folder) or is_adapter(folder)
        else models_among(folder.glob("[!.]*"))
    )
    if len(models) > 1:
        names = ", ".join(model.name for model in models)
        raise FatalError(f"{folder} holds several models; name one of them: {names}")
    return models[0] if models else folder


def list_models(folder: Path) -> list[ModelFiles]:
    """Return the GGUF files in a folder, and the models in the folders in it, by name."""
    entries = sorted(entry for entry in folder.absolute().iterdir() if entry.name[0] != ".")
    found = [ModelFiles(name_of(file), file) for file in models_among(entries) if file.is_file()]
    for entry in entries:
        try:
            if entry.is_dir():
                found += _list_subfolder(entry)
        except (OSError, FatalError) as error:  # such as lost+found
            log.warning("--models_dir: skipping %s: %s", entry.name, error)
    return sorted(found, key=lambda model: model.name.lower())


def _list_subfolder(folder: Path) -> list[ModelFiles]:
    """A folder gives its name to its model, unless it holds several GGUF files."""
    if has_plain_weights(folder) or is_adapter(folder):
        return [ModelFiles(folder.name, folder)]
    files = models_among(folder.glob("[!.]*"))
    return [ModelFiles(name_of(file) if files[1:] else folder.name, file) for file in files]
