"""Downloads a model from the Hugging Face Hub, unless the local cache has a complete copy.

huggingface_hub is slow to import, so each function imports it only when it is needed.
"""

import gc
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from llama_serve.errors import FatalError, first_line
from llama_serve.files.gguf_header import parts_of
from llama_serve.files.gguf_names import models_among, pick, pick_mmproj, quant_of
from llama_serve.files.json import read_json
from llama_serve.files.layout import (
    PICKLED_WEIGHTS,
    find_tokenizer,
    has_metas_layout,
    has_plain_weights,
    list_tiktoken_patterns,
)
from llama_serve.files.model_kind import Module, read_model_type, read_modules, recognise
from llama_serve.files.peft_config import CONFIG_FILE, WEIGHTS_FILES, is_adapter, read_peft_config
from llama_serve.files.remote_gguf import copy_without_weights
from llama_serve.logs import is_watched

log = logging.getLogger(__name__)

METAS_WEIGHTS = "consolidated.*.pth"
SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model"]
DOWNLOADS = [*SMALL_FILES, "model*.safetensors", "gptq_model*.safetensors", METAS_WEIGHTS]
# The files from which transformers builds a tokenizer if there is no tokenizer.json.
VOCABULARIES = ["vocab.txt", "merges.txt", "spiece.model", "spm.model", "sentencepiece*.model"]
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"

# Is given a model's folder or GGUF file without its weights. Raises FatalError to refuse the model.
Preview = Callable[[Path], object]


@dataclass(frozen=True)
class Repo:
    """A repository on the Hub, and how it may be reached."""

    id: str
    token: str | None = field(default=None, repr=False)  # None: HF_TOKEN, or the saved login
    is_offline: bool = False

    def __str__(self) -> str:
        return self.id


class _Refusal(FatalError):
    """A Preview's error. Unlike after a failure of the Hub, no cached model takes its place."""


class _Index(Struct):
    weight_map: dict[str, str] = {}


def download(
    repo: Repo, quant: str | None, check: Callable[[Path], object], preview: Preview | None = None
) -> Path:
    """Return the local folder of a model or of a PEFT adapter, or a model's first GGUF file.

    `check` must raise FatalError if a decoder's folder is incomplete. `preview` is called before
    any weights are fetched, if the Hub delivers the rest without them.
    """
    if repo.is_offline:
        return _find_offline(repo, quant, check)
    if quant:
        return _cached_gguf(repo, quant) or _download_gguf(repo, quant, preview)

    # A complete copy in the cache needs no network. A partial copy is completed below.
    if cached := _cached_folder(repo, check, is_online=True):
        return cached
    try:
        log.info("fetching %s from Hugging Face", repo)
        if preview:
            _preview_folder(repo, preview)
        folder = _snapshot(repo, local_files_only=False)
        if (folder / CONFIG_FILE).exists() and _lacks_model(repo):
            return _download_peft(repo, folder)
        if not has_metas_layout(folder):
            # An index may give its shards any names.
            _snapshot(repo, False, [NAMED_TEMPLATES, *_shards_of(folder, "model.safetensors")])
            _fetch_the_rest(repo, folder, local_files_only=False)
        return folder if _holds_a_model(folder) else _download_gguf(repo, None, preview)
    except _Refusal:
        raise
    except FatalError:
        if cached := _cached_folder(repo, check, is_online=False) or _cached_gguf(repo, None):
            return cached
        raise


def show_headers(repo: Repo, quant: str | None, preview: Preview) -> None:
    """Call `preview` if `download` would, and fetch no weights."""
    at_top = [name for name in _list_files(repo) if "/" not in name]
    if quant or not _matching(at_top, ["*.safetensors", PICKLED_WEIGHTS, METAS_WEIGHTS]):
        _preview_gguf(repo, _pick_gguf(repo, quant), preview)
    else:
        _preview_folder(repo, preview)


def download_adapter(repo: Repo, quant: str | None, preview: Preview) -> Path:
    """Return a LoRA adapter's local folder, or its GGUF file, which `preview` is shown first."""
    with suppress(FatalError):
        if not quant and _has_peft_files(folder := _snapshot(repo, True, [CONFIG_FILE])):
            return folder
    if cached := _cached_gguf(repo, quant):
        return cached
    if repo.is_offline:
        raise FatalError(f"{repo} is not a folder or in Hugging Face's cache, and --offline is set")
    log.info("fetching %s from Hugging Face", repo)
    names = _list_files(repo)
    if not quant and CONFIG_FILE in names:
        return _download_peft(repo, _snapshot(repo, False, [CONFIG_FILE]))
    if not models_among(map(Path, names)):
        raise FatalError(f"{repo} is not a LoRA adapter: it has no {CONFIG_FILE} or .gguf file")
    return _download_gguf(repo, quant, preview)


def download_mmproj(repo: Repo, model: Path, preview: Preview) -> Path | None:
    """Return the mmproj file that is published with a cached GGUF `model`, if there is one."""
    from huggingface_hub import constants, hf_hub_download, model_info

    revisions = _list_revisions(repo)
    model = Path(*model.parts[model.parts.index(_cache_name(repo)) + 3 :])  # after snapshots/HASH
    cached = {file.relative_to(each): file for each in revisions for file in each.rglob("*.gguf")}
    if (name := pick_mmproj(cached, model)) or repo.is_offline or constants.HF_HUB_OFFLINE:
        return name and cached[name]
    failure = f"Hugging Face did not deliver the mmproj file of {repo}, if it has one"
    with _hub_request(repo, failure):  # Unlike list_repo_files, this call has a timeout.
        about = model_info(repo.id, timeout=constants.HF_HUB_ETAG_TIMEOUT, token=repo.token)
    if not (name := pick_mmproj((Path(file.rfilename) for file in about.siblings or ()), model)):
        return None
    _preview_gguf(repo, name, preview)
    log.info("fetching %s from Hugging Face", f"{repo}:{name.name}")
    with _hub_request(repo, failure):
        return Path(hf_hub_download(repo.id, name.as_posix(), token=repo.token))


def _download_peft(repo: Repo, folder: Path) -> Path:
    """Fetch the weights of the adapter whose config is in `folder`, unless that refuses it."""
    with _refusing(folder, shown_as=repo.id):
        read_peft_config(folder)
    for name in WEIGHTS_FILES:
        if (_snapshot(repo, False, [name]) / name).exists():
            return folder
    raise FatalError(f"{repo} lacks the adapter's weights, {' or '.join(WEIGHTS_FILES)}")


def _has_peft_files(folder: Path) -> bool:
    return (folder / CONFIG_FILE).exists() and any((folder / n).exists() for n in WEIGHTS_FILES)


def _lacks_model(repo: Repo) -> bool:
    """Whether a repository has only an adapter's weights, as far as the files' names tell."""
    names = [name for name in _list_files(repo) if not re.search("lora|adapter", name.lower())]
    at_top = [name for name in names if "/" not in name]
    weights = _matching(at_top, ["*.safetensors", PICKLED_WEIGHTS, METAS_WEIGHTS, "modules.json"])
    return not (weights or models_among(map(Path, names)))


def _list_files(repo: Repo) -> list[str]:
    from huggingface_hub import list_repo_files

    with _hub_request(repo):
        return list_repo_files(repo.id, token=repo.token)


def _find_offline(repo: Repo, quant: str | None, check: Callable[[Path], object]) -> Path:
    """Return the cached model. If a folder may be incomplete, loading it tells what it lacks."""
    complete = None if quant else _cached_folder(repo, check, is_online=False)
    if found := complete or _cached_gguf(repo, quant):
        return found
    with suppress(FatalError):
        if not quant and _holds_a_model(folder := _snapshot(repo, local_files_only=True)):
            return folder
    name = f"{repo}:{quant}" if quant else repo.id
    raise FatalError(f"{name} is not a folder or in Hugging Face's cache, and --offline is set")


def _holds_a_model(folder: Path) -> bool:
    """With a modules.json, the weights may all be in subfolders."""
    return has_plain_weights(folder) or (folder / "modules.json").exists()


def _preview_folder(repo: Repo, preview: Preview) -> None:
    """Fetch the small files of a model in Hugging Face's layout, and show them to `preview`."""
    try:
        names = _list_files(repo)
        at_top = [name for name in names if "/" not in name and name not in WEIGHTS_FILES]
        # Beside GGUF files or Meta's, a config.json does not describe what will be loaded.
        has_weights = _matching(at_top, ["*.safetensors", PICKLED_WEIGHTS])
        if "config.json" not in names or not has_weights or _matching(at_top, [METAS_WEIGHTS]):
            return
        wanted = _matching(at_top, SMALL_FILES) + _matching(names, [NAMED_TEMPLATES])
        folder = _snapshot(repo, False, wanted)
        if vocabularies := _matching(at_top, list_tiktoken_patterns(read_model_type(folder))):
            _snapshot(repo, False, vocabularies)
    except FatalError:
        return  # If the Hub is at fault, the download itself reports it.
    with _refusing(folder, shown_as=repo.id):
        preview(folder)


def _preview_gguf(repo: Repo, model: Path, preview: Preview) -> None:
    """Show `preview` a copy of a GGUF model that has no weights."""
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with _refusing(folder, shown_as=str(repo.id / model.parent)):
            try:
                for part in parts_of(model):
                    copy_without_weights(repo.id, part.as_posix(), folder / part.name, repo.token)
            except FatalError:
                raise
            except Exception as error:  # The hub's errors come from several libraries.
                log.info("cannot check %s before its download: %s", model.name, first_line(error))
                return
            preview(folder / model.name)


@contextmanager
def _refusing(folder: Path, shown_as: str) -> Iterator[None]:
    try:
        yield
    except FatalError as error:
        raise _Refusal(str(error).replace(str(folder), shown_as)) from None


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def _cached_folder(repo: Repo, check: Callable[[Path], object], is_online: bool) -> Path | None:
    """Return the repository's folder in the cache, if it has every file that the model needs.

    tokenizer_config.json may hold the chat template, so a folder without it is accepted only
    offline.
    """
    with suppress(FatalError):
        folder = _snapshot(repo, local_files_only=True)
        if is_adapter(folder):  # If --lora fetched it, its tokenizer has yet to come.
            has_tokenizer = (folder / "tokenizer_config.json").exists()
            return folder if has_tokenizer or not is_online else None
        if not _is_causal(folder):
            return folder if _is_complete(repo, folder) else None
        check(folder)
        has_settings = has_metas_layout(folder) or (folder / "tokenizer_config.json").exists()
        if (has_settings or not is_online) and find_tokenizer(folder, read_model_type(folder)):
            return folder
    return None


def _is_causal(folder: Path) -> bool:
    with suppress(FatalError):
        return recognise(folder, None) in ("decoder", "causal")
    return False  # It is not recognised without a role, but may be with one.


def _fetch_the_rest(repo: Repo, folder: Path, local_files_only: bool) -> None:
    """Fetch sentence-transformers' module folders, and other files where the usual are missing.

    The other files are pickled weights, the VOCABULARIES and a tiktoken vocabulary.
    """
    modules = read_modules(folder)
    if wanted := [f"{m.path}/{name}" for m in modules if m.path for name in DOWNLOADS]:
        _snapshot(repo, local_files_only, wanted)
    subfolders = _weight_folders(modules)
    wanted = [str(p / PICKLED_WEIGHTS) for p in subfolders if not _has_safetensors(folder / p)]
    if not (folder / subfolders[0] / "tokenizer.json").exists():
        wanted += [str(subfolders[0] / name) for name in VOCABULARIES]
        wanted += list_tiktoken_patterns(read_model_type(folder))
    if wanted:
        _snapshot(repo, local_files_only, wanted)


def _is_complete(repo: Repo, folder: Path) -> bool:
    """Return whether a cached model that is not a causal LM has all its files.

    Other programs leave partial copies in the cache: transformers skips modules.json, for example.
    """
    _fetch_the_rest(repo, folder, local_files_only=True)  # Newer clients raise on a missing file.
    if not (modules := read_modules(folder)) and recognise(folder, None) == "embedding":
        return False
    subfolders = [folder / subfolder for subfolder in _weight_folders(modules)]
    return (
        all(map(_has_all_weights, subfolders))
        and all((folder / module.path / "config.json").exists() for module in modules[:2])
        and (subfolders[0] / "tokenizer.json").exists()
    )


def _weight_folders(modules: Sequence[Module]) -> list[Path]:
    """Return the subfolders that hold weights, starting with the transformer's."""
    weighted = [m for m in modules if m.name in ("Transformer", "Dense", "LayerNorm")]
    return [Path(module.path) for module in weighted] or [Path()]


def _has_safetensors(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def _has_all_weights(folder: Path) -> bool:
    return any(
        all((folder / shard).exists() for shard in _shards_of(folder, name))
        for name in ("model.safetensors", "pytorch_model.bin")
    )


def _shards_of(folder: Path, name: str) -> list[str]:
    """Return the files that the index of `name` lists, or `name` itself if it has no index."""
    index = read_json(folder / f"{name}.index.json", _Index, _Index())
    return sorted(set(index.weight_map.values())) or [name]


def _snapshot(repo: Repo, local_files_only: bool, patterns: Sequence[str] = ()) -> Path:
    """Fetch the files that match `patterns`, by default the top-level DOWNLOADS, into the cache."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    def fetch(revision: str | None = None) -> str:
        return snapshot_download(
            repo.id,
            token=repo.token,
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
            config = hf_hub_download(repo.id, "config.json", token=repo.token)
            folder = fetch(Path(config).parent.name)
    if not local_files_only:
        gc.collect()  # Close the client's leaked progress bars, or they are redrawn at exit.
    return Path(folder)


def _cached_gguf(repo: Repo, quant: str | None) -> Path | None:
    """Return the first file of a cached GGUF model, from the latest revision with all its parts."""
    complete = {
        model.relative_to(revision): model
        for revision in _list_revisions(repo)
        for model in models_among(revision.rglob("*.gguf"))
        if all(part.exists() for part in parts_of(model))
    }
    model = pick(sorted(complete), quant)
    return model and complete[model]


def _list_revisions(repo: Repo) -> list[Path]:
    """Return a repository's folders in the cache, oldest first."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE, _cache_name(repo))
    return sorted(cache.glob("snapshots/*"), key=lambda revision: revision.stat().st_mtime)


def _cache_name(repo: Repo) -> str:
    return f"models--{repo.id.replace('/', '--')}"


def _pick_gguf(repo: Repo, quant: str | None) -> Path:
    models = models_among(map(Path, _list_files(repo)))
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
    return model


def _download_gguf(repo: Repo, quant: str | None, preview: Preview | None) -> Path:
    from huggingface_hub import hf_hub_download

    model = _pick_gguf(repo, quant)
    if preview and not _cached_gguf(repo, model.as_posix()):
        _preview_gguf(repo, model, preview)
    log.info("fetching %s from Hugging Face", f"{repo}:{model.name}")
    with _hub_request(repo):
        names = [part.as_posix() for part in parts_of(model)]
        paths = [hf_hub_download(repo.id, name, token=repo.token) for name in names]
    return Path(paths[0])


@contextmanager
def _hub_request(repo: Repo, failure: str = "") -> Iterator[None]:
    """Turn any failure of a Hub request into a FatalError. Show progress only on a terminal."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not is_watched():
        disable_progress_bars()
    try:
        yield
    except Exception as error:  # The hub's errors come from several libraries.
        failure = failure or (
            f"{repo} is not a folder, and Hugging Face did not deliver it (a gated model needs "
            "--hf_token or HF_TOKEN)"
        )
        raise FatalError(f"{failure}: {first_line(error)}") from None
