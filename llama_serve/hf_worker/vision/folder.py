"""Finds the tower in a model's Hugging Face folder."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from llama_serve.errors import FatalError
from llama_serve.files.json import read_json
from llama_serve.hf_worker.vision.source import TowerSource
from llama_serve.quant.format import STORED_DTYPES
from llama_serve.weights.huggingface import find_weight_files
from llama_serve.weights.tensor_files import LazyTensor, open_tensor_file

# Parts of a tensor's name that come and go with the release of transformers that saved it.
OPTIONAL_PARTS = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")


def open_folder(folder: Path) -> TowerSource:
    config = read_json(folder / "config.json", dict[str, Any])
    # transformers 5 saves the preprocessor inside its processor's file, and reads that first.
    processor = read_json(folder / "processor_config.json", dict[str, Any], {})
    preprocessor = processor.get("image_processor") or read_json(
        folder / "preprocessor_config.json", dict[str, Any]
    )
    stored = {
        key: tensor
        for file in find_weight_files(folder, config.get("transformers_weights"))
        for key, tensor in open_tensor_file(file).items()
    }
    tensors = {
        OPTIONAL_PARTS.sub("", key): partial(_read, folder, key, tensor)
        for key, tensor in stored.items()
    }
    is_float32 = not any(tensor.type in ("BF16", "F16") for tensor in stored.values())
    return TowerSource(folder, config, preprocessor, tensors, is_float32)


def _read(folder: Path, key: str, tensor: LazyTensor) -> Tensor:
    if tensor.type not in STORED_DTYPES:
        raise FatalError(
            f"{folder}: the tensor {key} is {tensor.type}; a vision tower must be BF16, F16 or F32"
        )
    return tensor.data
