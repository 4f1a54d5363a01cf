"""The kinds of vision tower that run here, and what a model's files say of its own."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from llama_serve.errors import FatalError
from llama_serve.files.gguf_header import Header, StoredTensor, read_header
from llama_serve.files.gguf_names import pick_own_mmproj
from llama_serve.files.model_kind import read_model_type

# By llama.cpp's projector type, the model types in config.json that have such a tower.
MODEL_TYPES = {
    "idefics3": ("idefics3", "smolvlm"),
    "qwen3vl_merger": ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"),
    "gemma3": ("gemma3",),
    "gemma4v": ("gemma4",),
}
# Found in the names of a tower's tensors, in Hugging Face's layout.
TOWER_TENSOR = re.compile(r"vision|visual\.|connector\.|multi_modal_projector\.")
_AUDIO_TENSORS = ("a.", "mm.a.")


@dataclass(frozen=True)
class Mmproj:
    """A GGUF file that holds a vision tower and its projector into a decoder's embeddings."""

    path: Path
    projector: str  # a key of MODEL_TYPES
    width: int  # of the decoder's embeddings
    header: Header

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        """Those for images. The file may hold an audio tower too."""
        every = self.header.tensors.items()
        return {name: tensor for name, tensor in every if not name.startswith(_AUDIO_TENSORS)}

    @property
    def num_weights(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())


def is_mmproj(header: Header) -> bool:
    return header.metadata.get("general.architecture") == "clip"


def read_mmproj(path: Path) -> Mmproj:
    """Read the file's header. Raise FatalError unless it has a vision tower that runs here."""
    header = read_header(path)
    metadata = header.metadata
    if not is_mmproj(header):
        architecture = metadata.get("general.architecture")
        raise FatalError(f"{path} is not an mmproj file: its architecture is {architecture!r}")
    if not metadata.get("clip.has_vision_encoder"):
        raise FatalError(f"{path} has no vision tower, and audio is not supported")
    projector = str(metadata.get("clip.projector_type", metadata.get("clip.vision.projector_type")))
    if projector not in MODEL_TYPES:
        known = ", ".join(MODEL_TYPES)
        raise FatalError(f"{path} has the projector type {projector!r}; supported: {known}")
    if any(name.startswith("v.deepstack.") for name in header.tensors):
        raise FatalError(f"{path} has Qwen3-VL's deepstack layers, which are not supported")
    if not isinstance(width := metadata.get("clip.vision.projection_dim"), int):
        raise FatalError(f"{path} is damaged: it lacks clip.vision.projection_dim")
    return Mmproj(path, projector, width, header)


def has_preprocessor(folder: Path) -> bool:
    return any(folder.glob("*processor_config.json"))


def seems_to_have_tower(model: Path) -> bool:
    """Judge by a local folder or GGUF file. Only a load shows that the tower suits and fits."""
    if model.is_dir():
        model_type = read_model_type(model)
        return has_preprocessor(model) and any(model_type in each for each in MODEL_TYPES.values())
    if not (path := pick_own_mmproj([*model.parent.glob("[!.]*.gguf")], model)):
        return False
    try:
        read_mmproj(path)
    except FatalError:
        return False
    return True
