"""Fetches a model from Hugging Face, unless its cache holds one. The client is slow to import."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from llama_serve.errors import FatalError, first_line
from llama_serve.files.gguf_header import parts_of
from llama_serve.files.gguf_names import models_among, pick, quant_of
from llama_serve.files.json import read_json
from llama_serve.files.layout import PICKLED_WEIGHTS, has_metas_layout, has_plain_weights
from llama_serve.files.model_kind import Module, read_modules, recognise
from llama_serve.logs import is_watched

log = logging.getLogger(__name__)

DOWNLOADS = ["*.json", "*.jinja", "model*.safetensors", "consolidated.*.pth", "tokenizer.model"]
# What transformers makes a tokenizer of, where there is no tokenizer.json.
VOCABULARIES = ["vocab.txt", "merges.txt", "spiece.model", "spm.model", "sentencepiece*.model"]


def download(repo: str, quant: str | None, check: Callable[[Path], object]) -> Path:
    """A folder, or a first GGUF file. `check` raises FatalError if a decoder's is not whole."""
    if quant:
        return _cached_gguf(repo, quant) or _download_gguf(repo, quant)

    # A whole copy in the cache starts with no network; a part of one is completed.
    if cached := _cached_folder(repo, check, is_online=True):
        return cached
    try:
        log.info("fetching %s from Hugging Face", repo)
        folder = _snapshot(repo, local_files_only=False)
        if not has_metas_layout(folder):
            _fetch_the_rest(repo, folder, local_files_only=False)
        has_modules = (folder / "modules.json").exists()  # They may keep all weights in folders.
        return folder if has_plain_weights(folder) or has_modules else _download_gguf(repo, None)
    except FatalError:
        if cached := _cached_folder(repo, check, is_online=False) or _cached_gguf(repo, None):
            return cached
        raise


def _cached_folder(repo: str, check: Callable[[Path], object], is_online: bool) -> Path | None:
    """The repository's folder in the cache, if it has all that the model needs.

    A missing tokenizer_config.json may hold the chat template, so only offline is it done without.
    """
    with suppress(FatalError):
        folder = _snapshot(repo, local_files_only=True)
        if not _is_causal(folder):
            return folder if _is_complete(repo, folder) else None
        check(folder)
        has_settings = has_metas_layout(folder) or (folder / "tokenizer_config.json").exists()
        if (has_settings or not is_online) and any(folder.glob("tokenizer.*")):
            return folder
    return None


def _is_causal(folder: Path) -> bool:
    with suppress(FatalError):
        return recognise(folder, None) in ("decoder", "causal")
    return False  # A role may yet make something of it.


def _fetch_the_rest(repo: str, folder: Path, local_files_only: bool) -> None:
    """Modules' folders, and the older forms of whatever the repository lacks in the newer."""
    modules = read_modules(folder)
    if wanted := [f"{m.path}/{name}" for m in modules if m.path for name in DOWNLOADS]:
        _snapshot(repo, local_files_only, wanted)
    subfolders = _weight_folders(modules)
    wanted = [str(p / PICKLED_WEIGHTS) for p in subfolders if not _has_safetensors(folder / p)]
    if not (folder / subfolders[0] / "tokenizer.json").exists():
        wanted += [str(subfolders[0] / name) for name in VOCABULARIES]
    if wanted:
        _snapshot(repo, local_files_only, wanted)


def _is_complete(repo: str, folder: Path) -> bool:
    """Other programs leave parts in the cache: transformers takes no modules.json, for one."""
    _fetch_the_rest(repo, folder, local_files_only=True)  # Newer clients know what is missing.
    if not (modules := read_modules(folder)) and recognise(folder, None) == "embedding":
        return False
    subfolders = [folder / subfolder for subfolder in _weight_folders(modules)]
    return (
        all(map(_has_all_weights, subfolders))
        and all((folder / module.path / "config.json").exists() for module in modules[:2])
        and (subfolders[0] / "tokenizer.json").exists()
    )


def _weight_folders(modules: Sequence[Module]) -> list[Path]:
    """The transformer's comes first."""
    weighted = [m for m in modules if m.name in ("Transformer", "Dense", "LayerNorm")]
    return [Path(module.path) for module in weighted] or [Path()]


def _has_safetensors(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def _has_all_weights(folder: Path) -> bool:
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = read_json(folder / f"{name}.index.json", dict[str, Any], {})
        shards = {*index.get("weight_map", {}).values()} or {name}
        if all((folder / shard).exists() for shard in shards):
            return True
    return False


def _snapshot(repo: str, local_files_only: bool, patterns: Sequence[str] = ()) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    def fetch(revision: str | None = None) -> str:
        return snapshot_download(
            repo,
            revision=revision,
            allow_patterns=list(patterns or DOWNLOADS),
            # Folders such as original/ and onnx/ hold the same weights in other layouts.
            ignore_patterns=None if patterns else ["*/*"],
            local_files_only=local_files_only,
        )

    with _hub_request(repo):
        try:
            folder = fetch()
        except LocalEntryNotFoundError as error:
            if not isinstance(error.__cause__, HfHubHTTPError):
                raise
            # A caching mirror may name a newer commit than it holds, and then cannot list that
            # commit's files. A downloaded file's folder is named after the commit that it holds.
            folder = fetch(Path(hf_hub_download(repo, "config.json")).parent.name)
    if not local_files_only:
        gc.collect()  # The client leaves its bars open, in a cycle, to be drawn again at exit.
    return Path(folder)


def _cached_gguf(repo: str, quant: str | None) -> Path | None:
    """From the latest revision that has all its parts."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    revisions = sorted(cache.glob("snapshots/*"), key=lambda r: r.stat().st_mtime)
    complete = {
        model.relative_to(revision): model
        for revision in revisions
        for model in models_among(revision.rglob("*.gguf"))
        if all(part.exists() for part in parts_of(model))
    }
    model = pick(sorted(complete), quant)
    return model and complete[model]


def _download_gguf(repo: str, quant: str | None) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    with _hub_request(repo):
        models = models_among(map(Path, list_repo_files(repo)))
    if not models:
        wanted = (
            ".gguf"
            if quant
            else "model*.safetensors, pytorch_model*.bin, consolidated.*.pth or .gguf"
        )
        raise FatalError(f"{repo} has no {wanted} file")
    if not (model := pick(models, quant)):
        offered = ", ".join(sorted({quant_of(model) for model in models}))
        raise FatalError(f"{repo} has no {quant} file; it has {offered}")
    log.info("fetching %s from Hugging Face", f"{repo}:{model.name}")
    with _hub_request(repo):
        paths = [hf_hub_download(repo, part.as_posix()) for part in parts_of(model)]
    return Path(paths[0])


@contextmanager
def _hub_request(repo: str) -> Iterator[None]:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not is_watched():
        disable_progress_bars()
    try:
        yield
    except Exception as error:  # The hub's errors come from several libraries.
        raise FatalError(
            f"{repo} is not a folder, and Hugging Face did not deliver it (a gated model needs "
            f"HF_TOKEN): {first_line(error)}"
        ) from None
