"""SmolVLM and Idefics3: a grid of square crops, and then the whole image as one more."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers.models.idefics3 import image_processing_pil_idefics3 as preprocessing
from transformers.models.idefics3.modeling_idefics3 import (
    Idefics3Connector,
    Idefics3VisionTransformer,
)

from llama_serve.config.settings import Settings
from llama_serve.hf_worker.vision.tower import Tower, make_contiguous, max_rows
from llama_serve.ipc.images import ImageMarkers, Layout

BORDER = "<fake_token_around_image>"
GPU_BATCH_SIZE = 8  # in crops. A CPU is fastest with one, which stays in its caches.


class SmolVlmTower(Tower):
    """transformers' classes for SmolVLM are copies of those for Idefics3."""

    markers = ImageMarkers(placeholder="<image>", row="<image>")

    def __init__(self, config: Any, preprocessor: dict[str, Any], settings: Settings) -> None:
        super().__init__()
        config.vision_config._attn_implementation = "sdpa"
        self.vision_model = Idefics3VisionTransformer(config.vision_config)
        self.vision_model.embeddings.register_forward_hook(make_contiguous)
        self.connector = Idefics3Connector(config)  # type: ignore[no-untyped-call]
        self._processor: Any = preprocessing.Idefics3ImageProcessorPil(**preprocessor)
        self._crop_side = self._processor.max_image_size["longest_edge"]
        self._least_side = config.vision_config.patch_size * config.scale_factor  # of one row
        self._crop_rows = (self._crop_side // self._least_side) ** 2
        side = self._processor.size["longest_edge"]
        own = (math.prod(self._grid(side, side, side)) + 1) * self._crop_rows
        self._max_crops = max_rows(settings, own) // self._crop_rows
        self.largest_size = side, side

    def lay_out(self, width: int, height: int) -> Layout:
        down, across = self._grid(width, height, self._longest_edge(width, height))
        texts = [
            "\n" * (row > 0 and column == 0) + f"{BORDER}<row_{row + 1}_col_{column + 1}>"
            for row in range(down)
            for column in range(across)
        ]
        texts.append("\n\n" * bool(texts) + f"{BORDER}<global-img>")
        return Layout([*texts, BORDER], [self._crop_rows] * len(texts))

    def encode(self, image: Image.Image) -> Tensor:
        return self._encode(image, size={"longest_edge": self._longest_edge(*image.size)})

    def try_out(self) -> Tensor:
        size = {"longest_edge": self._least_side}
        return self._encode(Image.new("RGB", (1, 1)), size=size, max_image_size=size)

    def _encode(self, image: Image.Image, **sizes: dict[str, int]) -> Tensor:
        inputs = self._processor(image, do_resize=True, do_pad=False, **sizes)
        crops = inputs["pixel_values"][0]  # each [channels, side, side], so none needs a mask
        step = GPU_BATCH_SIZE if self.vision_model.device.type == "cuda" else 1
        batches = (np.stack(crops[at : at + step]) for at in range(0, len(crops), step))
        return torch.cat([self(torch.from_numpy(batch)) for batch in batches])

    def forward(self, crops: Tensor) -> Tensor:
        patches = self.vision_model(self.place(crops)).last_hidden_state
        rows: Tensor = self.connector(patches)
        return rows.flatten(0, 1)

    def _longest_edge(self, width: int, height: int) -> int:
        """Return the preprocessor's own, less as many crops as the limit on rows requires."""
        edges = range(self._processor.size["longest_edge"], self._crop_side, -self._crop_side)
        fitting = (e for e in edges if math.prod(self._grid(width, height, e)) < self._max_crops)
        return next(fitting, min(edges.start, self._crop_side))

    def _grid(self, width: int, height: int, longest_edge: int) -> tuple[int, int]:
        """Return the number of crops down and across, or zeros if the image is not split.

        transformers' `get_number_of_image_patches` rounds otherwise than its preprocessor does.
        """
        shape_only = np.empty((0, height, width))
        height, width = preprocessing.get_resize_output_image_size(shape_only, longest_edge)
        along = math.ceil(max(height, width) / self._crop_side)
        if along == 1 or not self._processor.do_image_splitting:
            return 0, 0
        side = along * self._crop_side  # The long side grows to whole crops, and then the short.
        short = int(side / (width / height)) if width >= height else int(side * (width / height))
        beside = math.ceil(short / self._crop_side)
        return (beside, along) if width >= height else (along, beside)
