"""Tells the two layouts of a model's folder apart, for the readers of weights and of text alike."""

from pathlib import Path

PICKLED_WEIGHTS = "pytorch_model*.bin"


def has_metas_layout(folder: Path) -> bool:
    """Some folders carry both params.json and config.json; then the weights decide."""
    if not (folder / "params.json").is_file():
        return False
    return any(folder.glob("consolidated.*.pth")) or not (folder / "config.json").is_file()


def has_plain_weights(folder: Path) -> bool:
    """In either layout. A folder of GGUF files may carry a config.json too."""
    patterns = "*.safetensors", PICKLED_WEIGHTS, "consolidated.*.pth"
    return any(any(folder.glob(pattern)) for pattern in patterns)
