"""Qwen3.5 and Qwen4: the image keeps its size and shape, with a row for each square of patches."""

import math
from typing import Any

from PIL import Image
from torch import Tensor, nn
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as preprocessing

from llama_serve.config.settings import Settings
from llama_serve.hf_worker.vision.pixels import BadImageError
from llama_serve.hf_worker.vision.tower import Tower, build_vision_model, max_rows
from llama_serve.ipc.images import ImageMarkers, Layout

MAX_ASPECT_RATIO = 200  # transformers' limit


class _PatchEmbedding(nn.Module):
    """Each patch fills the convolution's kernel, so it is a matrix product, which is faster."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.proj = convolution

    def forward(self, patches: Tensor) -> Tensor:
        return nn.functional.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class QwenTower(Tower):
    markers = ImageMarkers(
        placeholder="<|image_pad|>",
        row="<|image_pad|>",
        opening="<|vision_start|>",
        closing="<|vision_end|>",
    )

    def __init__(self, config: Any, preprocessor: dict[str, Any], settings: Settings) -> None:
        super().__init__()
        self.visual = build_vision_model(config)
        self.visual.patch_embed = _PatchEmbedding(self.visual.patch_embed.proj)
        self._processor: Any = preprocessing.Qwen2VLImageProcessorPil(**preprocessor)
        self._side = self._processor.patch_size * self._processor.merge_size  # of a row, in pixels
        size, area = self._processor.size, self._side**2  # Its two "edges" are numbers of pixels.
        self._max_rows = max_rows(settings, own=size["longest_edge"] // area)
        is_own = self._max_rows == size["longest_edge"] // area
        self._max_pixels = size["longest_edge"] if is_own else self._max_rows * area
        self._min_pixels = min(size["shortest_edge"], self._max_pixels)
        down = math.isqrt(self._max_rows)
        self.largest_size = self._max_rows // down * self._side, down * self._side

    def lay_out(self, width: int, height: int) -> Layout:
        down, across = self._grid(width, height)
        return Layout(["", ""], [down * across], (down, across))

    def encode(self, image: Image.Image) -> Tensor:
        down, across = self._grid(*image.size)
        size = across * self._side, down * self._side
        return self.forward(image.resize(size, self._processor.resample))

    def try_out(self) -> Tensor:
        return self.forward(Image.new("RGB", (self._side, self._side)))

    def forward(self, resized: Image.Image) -> Tensor:
        inputs = self._processor(resized, do_resize=False, return_tensors="pt")
        patches = self.place(inputs["pixel_values"])
        grid = inputs["image_grid_thw"].to(patches.device)
        rows: Tensor = self.visual(patches, grid).pooler_output
        return rows

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the number of rows down and across."""
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise BadImageError(
                f"is {width} by {height} pixels, and this model takes none whose one side is over "
                f"{MAX_ASPECT_RATIO} times the other"
            )
        size = preprocessing.smart_resize(
            height, width, self._side, self._min_pixels, self._max_pixels
        )
        down, across = (pixels // self._side for pixels in size)
        if down * across <= self._max_rows:
            return down, across
        # transformers has rounded a short side up, and so passed the limit.
        short = min(down, across, math.isqrt(self._max_rows))
        long = min(max(down, across), self._max_rows // short)
        return (short, long) if down <= across else (long, short)
