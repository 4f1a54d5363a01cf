"""Fetches a model from Hugging Face, unless its cache holds one. The client is slow to import."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llama_serve.errors import FatalError, first_line
from llama_serve.gguf_file import parts_of
from llama_serve.layout import has_metas_layout, has_plain_weights
from llama_serve.weights.gguf_names import models_among, pick, quant_of

DOWNLOADS = ["*.json", "*.jinja", "model*.safetensors", "consolidated.*.pth", "tokenizer.model"]


def download(repo: str, quant: str | None, check: Callable[[Path], object]) -> Path:
    """A folder, or a first GGUF file. `check` raises FatalError for a folder that is not whole."""
    if quant:
        return _cached_gguf(repo, quant) or _download_gguf(repo, quant)

    # A whole copy in the cache starts with no network; a part of one is completed.
    with suppress(FatalError):
        check(folder := _snapshot(repo, local_files_only=True))
        has_settings = has_metas_layout(folder) or (folder / "tokenizer_config.json").exists()
        if has_plain_weights(folder) and has_settings and any(folder.glob("tokenizer.*")):
            return folder
    try:
        folder = _snapshot(repo, local_files_only=False)
        return folder if has_plain_weights(folder) else _download_gguf(repo, None)
    except FatalError:
        if cached := _cached_gguf(repo, None):
            return cached
        raise


def _snapshot(repo: str, local_files_only: bool) -> Path:
    from huggingface_hub import snapshot_download

    with _asking_for(repo):
        folder = snapshot_download(
            repo,
            allow_patterns=DOWNLOADS,
            ignore_patterns=["*/*"],  # such as original/, the same weights in Meta's layout
            local_files_only=local_files_only,
        )
    return Path(folder)


def _cached_gguf(repo: str, quant: str | None) -> Path | None:
    """From the latest revision that has all its parts."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    revisions = sorted(cache.glob("snapshots/*"), key=lambda r: r.stat().st_mtime)
    whole = {
        model.relative_to(revision): model
        for revision in revisions
        for model in models_among(revision.rglob("*.gguf"))
        if all(part.exists() for part in parts_of(model))
    }
    model = pick(sorted(whole), quant)
    return model and whole[model]


def _download_gguf(repo: str, quant: str | None) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    with _asking_for(repo):
        models = models_among(map(Path, list_repo_files(repo)))
    if not models:
        wanted = ".gguf" if quant else "model*.safetensors, consolidated.*.pth or .gguf"
        raise FatalError(f"{repo} has no {wanted} file")
    if not (model := pick(models, quant)):
        offered = ", ".join(sorted({quant_of(model) for model in models}))
        raise FatalError(f"{repo} has no {quant} file; it has {offered}")
    with _asking_for(repo):
        paths = [hf_hub_download(repo, part.as_posix()) for part in parts_of(model)]
    return Path(paths[0])


@contextmanager
def _asking_for(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors come from several libraries.
        raise FatalError(
            f"{repo} is not a folder, and Hugging Face did not deliver it (a gated model needs "
            f"HF_TOKEN): {first_line(error)}"
        ) from None
