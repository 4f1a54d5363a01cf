"""Opens a model for sizing. Of one on the Hugging Face Hub, only the headers are fetched."""

from pathlib import Path

from msgspec.structs import replace

from llama_serve.config.settings import Settings
from llama_serve.engine.startup.adapters import find_adapters
from llama_serve.engine.startup.discover import find_model
from llama_serve.engine.startup.placement import Placement, Ranks, is_quantized, place
from llama_serve.errors import FatalError
from llama_serve.files.hub import Repo, show_headers
from llama_serve.files.layout import has_metas_layout, has_plain_weights
from llama_serve.weights.locate import DEFAULT_MODEL, HUB_ID, locate


def open_headers(model: Settings, num_ranks: int) -> tuple[str, Placement]:
    """Return a model's name and where it runs, whatever GPUs and memory this machine has."""
    device = model.device if ":" in model.device else "cpu"
    model = replace(model, device=device, backend="auto", load="on_demand")
    name, ranks = model.model or model.ckpt_dir, Ranks(num_ranks, num_ranks)
    try:
        files = locate(name, is_offline=True)
    except FatalError:
        name = name or DEFAULT_MODEL
        if model.offline or not (match := HUB_ID.fullmatch(name)) or match[1].endswith(".gguf"):
            raise
        repo, found = Repo(match[1], model.hf_token or None), []
        quant = None if match[2] == "latest" else match[2]
        show_headers(repo, quant, lambda path: found.append(_place_bare(path, model, ranks)))
        if not found:
            raise FatalError(f"cannot read the headers of {name}; download it first") from None
        return model.alias or name, found[0]
    folder = files.folder
    if (folder / "config.json").exists() and not (
        has_plain_weights(folder) or has_metas_layout(folder) or any(folder.glob("*/*.safetensors"))
    ):
        return model.alias or files.name, _place_bare(folder, model, ranks)
    return model.alias or files.name, find_model(replace(model, offline=True), ranks)[1]


def _place_bare(path: Path, model: Settings, ranks: Ranks) -> Placement:
    """`path` is a folder without its weights files, or a GGUF file whose weights are zeros."""
    placement = place(path, model, ranks, path.is_file(), [*find_adapters(model)])
    if placement.source and path.is_dir() and is_quantized(path):
        raise FatalError(f"{path} is quantized, so only its weights files tell its size")
    return placement
