"""What a tower is built from, whichever kind of file holds it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class TowerSource:
    """A tower's files in transformers' terms. Opening them reads no tensor."""

    path: Path  # for error messages
    config: dict[str, Any]  # as in config.json. Of `text_config`, only `hidden_size` matters.
    preprocessor: dict[str, Any]  # as in preprocessor_config.json
    # Functions that read a tensor, or return a view of its file. The names are those of the whole
    # model's `state_dict`, less `model.`: `visual.merger.norm.weight`, for example.
    tensors: Mapping[str, Callable[[], torch.Tensor]]
    is_float32: bool = False  # as stored. `--dtype auto` then keeps it.
