"""Tells Meta's checkpoint layout from Hugging Face's, for the weight and tokenizer readers."""

from pathlib import Path

PICKLED_WEIGHTS = "pytorch_model*.bin"


def has_metas_layout(folder: Path) -> bool:
    """Return whether the folder has Meta's layout. With both config files, the weights decide."""
    if not (folder / "params.json").is_file():
        return False
    return any(folder.glob("consolidated.*.pth")) or not (folder / "config.json").is_file()


def has_plain_weights(folder: Path) -> bool:
    """Return whether the folder has weights that are not GGUF, in either layout.

    A config.json does not show this, since a folder of GGUF files may have one too.
    """
    patterns = "*.safetensors", PICKLED_WEIGHTS, "consolidated.*.pth"
    return any(any(folder.glob(pattern)) for pattern in patterns)
