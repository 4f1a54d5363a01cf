"""What the worker needs of each kind of tower."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
import transformers
from PIL.Image import Image
from torch import Tensor

from llama_serve.config.settings import Settings
from llama_serve.ipc.images import ImageMarkers, Layout

DEFAULT_MAX_TOKENS = 4096
CONTEXT_SHARE = 0.75  # of --max_seq_len for one image. A question and its answer need the rest.


class Tower(torch.nn.Module, ABC):
    """transformers' preprocessor, vision model and projector, without the text model.

    A subclass takes transformers' config of the whole model, the preprocessor's values and the
    settings. It names its modules as the whole model does, which is how their tensors are found.
    """

    markers: ClassVar[ImageMarkers]
    overflows_float16: ClassVar[bool] = False
    largest_size: tuple[int, int]  # the width and height of an image that takes the most memory

    @abstractmethod
    def lay_out(self, width: int, height: int) -> Layout:
        """Return what `encode` will make of an image of this size, or raise BadImageError."""

    @abstractmethod
    def encode(self, image: Image) -> Tensor:
        """Return an RGB image's rows: [sum(runs), the text model's hidden size]."""

    @abstractmethod
    def try_out(self) -> Tensor:
        """Run every module on the least input that it takes, and return the rows."""

    def place(self, pixels: Tensor) -> Tensor:
        """Return the pixels on the weights' device, and in their dtype."""
        return pixels.to(next(self.parameters()))


def build_vision_model(config: Any) -> Any:
    """torch's attention never holds all scores at once, so memory is linear in the patches."""
    return transformers.AutoModel.from_config(  # type: ignore[no-untyped-call]
        config.vision_config, attn_implementation="sdpa", trust_remote_code=False
    )


def make_contiguous(module: torch.nn.Module, inputs: object, output: Tensor) -> Tensor:
    """A forward hook for SigLIP's embeddings, which come transposed from a convolution.

    The residual stream would keep that layout, and every norm would copy it.
    """
    return output.contiguous()


def max_rows(settings: Settings, own: int) -> int:
    """Return the most rows for one image. `own` is the most by the preprocessor's config."""
    rows = settings.image_max_tokens or min(own, DEFAULT_MAX_TOKENS)
    return min(rows, int(settings.max_seq_len * CONTEXT_SHARE)) if settings.max_seq_len else rows
