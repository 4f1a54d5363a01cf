"""Resolves --model to files on disk, and opens a folder with the reader for its layout."""

import re
from pathlib import Path

from llama_serve.errors import FatalError
from llama_serve.files.gguf_names import models_among
from llama_serve.files.hub import Preview, Repo, download, download_adapter
from llama_serve.files.layout import has_metas_layout
from llama_serve.files.on_disk import SEARCH_DIRS, ModelFiles, find_on_disk, model_in
from llama_serve.files.peft_config import CONFIG_FILE, WEIGHTS_FILES
from llama_serve.weights.checkpoint import StoredCheckpoint
from llama_serve.weights.huggingface import HuggingFaceCheckpoint
from llama_serve.weights.lora.gguf import read_adapter_header
from llama_serve.weights.meta import MetaCheckpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?")
# The owners of models that predate owner/name ids, and are still commonly named without one.
OWNERS = {
    "gpt2(-medium|-large|-xl)?": "openai-community",
    "distilgpt2": "distilbert",
    "t5-(small|base|large|3b|11b)": "google-t5",
    "bert-(base|large)(-multilingual)?-(un)?cased": "google-bert",
    "(xlm-)?roberta-(base|large)": "FacebookAI",
}


def locate(
    model: str | None,
    preview: Preview | None = None,
    *,
    token: str | None = None,
    is_offline: bool = False,
) -> ModelFiles:
    """Resolve a path, a name under checkpoints/ or a Hugging Face id, downloading if need be."""
    model = model or _default_model()
    if found := find_on_disk(model):
        return found
    if model.endswith(".gguf") and ":" not in model:
        raise FatalError(f"{model} is missing")
    if (match := HUB_ID.fullmatch(model)) and not Path(model).parent.is_dir():
        repo, quant = Repo(match[1], token, is_offline), None if match[2] == "latest" else match[2]
        return ModelFiles(model, download(repo, quant, open_folder, preview), repo_id=repo.id)
    for pattern, owner in OWNERS.items():
        if re.fullmatch(pattern, model):
            repo = Repo(f"{owner}/{model}", token, is_offline)
            return ModelFiles(model, download(repo, None, open_folder, preview))
    raise FatalError(
        f"{model} is not a folder, a name under checkpoints/ or a Hugging Face id (owner/name)"
    )


def locate_adapter(name: str, *, token: str | None = None, is_offline: bool = False) -> Path:
    """Resolve a value of --lora to a PEFT folder or a GGUF file, downloading if need be."""
    try:
        places = (Path(name).expanduser(), *(directory / name for directory in SEARCH_DIRS))
    except RuntimeError:
        raise FatalError(
            f"the adapter {name} is missing: the name after its ~ is no user's"
        ) from None
    if path := next((place.absolute() for place in places if place.exists()), None):
        if path.is_file():  # One of PEFT's own files stands for its folder.
            return path.parent if path.name in (CONFIG_FILE, *WEIGHTS_FILES) else path
        return path if (path / CONFIG_FILE).exists() else model_in(path)
    match = HUB_ID.fullmatch(name)
    if not match or Path(name).parent.is_dir() or match[1].endswith(".gguf"):
        raise FatalError(f"the adapter {name} is no folder, file or Hugging Face id (owner/name)")
    return download_adapter(Repo(match[1], token, is_offline), match[2], read_adapter_header)


def open_folder(folder: Path) -> StoredCheckpoint:
    """Open a checkpoint. Raise FatalError if a weights file is missing or damaged."""
    if has_metas_layout(folder):
        return MetaCheckpoint(folder)
    if (folder / "config.json").exists():
        return HuggingFaceCheckpoint(folder)
    if (folder / CONFIG_FILE).exists():
        raise FatalError(f"{folder} lacks the adapter's weights, {' or '.join(WEIGHTS_FILES)}")
    state = "has neither config.json nor params.json" if any(folder.glob("*")) else "is empty"
    raise FatalError(f"{folder} is not a model: it {state}")


def _default_model() -> str:
    """Return the only model under checkpoints/, or else DEFAULT_MODEL."""
    for directory in SEARCH_DIRS:
        entries = list(directory.glob("[!.]*"))
        models = [path for path in entries if path.is_dir()] or models_among(entries)
        if len(models) == 1:
            return str(models[0])
    return DEFAULT_MODEL
