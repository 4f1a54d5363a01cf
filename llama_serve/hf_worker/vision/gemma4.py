"""Gemma 4: the image keeps its shape, and is scaled up or down to fill a budget of rows."""

from typing import Any

from PIL import Image
from torch import Tensor
from transformers.models.gemma4 import image_processing_pil_gemma4 as preprocessing
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

from llama_serve.config.settings import Settings
from llama_serve.hf_worker.vision.tower import Tower, build_vision_model, max_rows
from llama_serve.ipc.images import ImageMarkers, Layout

BUDGETS = (70, 140, 280, 560, 1120)  # the numbers of rows that the models are trained for


class Gemma4Tower(Tower):
    markers = ImageMarkers(placeholder="<|image|>", row="<pad>")
    overflows_float16 = True

    def __init__(self, config: Any, preprocessor: dict[str, Any], settings: Settings) -> None:
        super().__init__()
        self.vision_tower = build_vision_model(config)
        self.embed_vision = Gemma4MultimodalEmbedder(config.vision_config, config.text_config)
        self._processor: Any = preprocessing.Gemma4ImageProcessorPil(**preprocessor)
        limit = max_rows(settings, own=self._processor.max_soft_tokens)
        budget = max((rows for rows in BUDGETS if rows <= limit), default=BUDGETS[0])
        self._processor.max_soft_tokens = budget
        self._side = self._processor.patch_size * self._processor.pooling_kernel_size  # of a row
        self.largest_size = budget * self._side, self._side

    def lay_out(self, width: int, height: int) -> Layout:
        patch, pooling = self._processor.patch_size, self._processor.pooling_kernel_size
        height, width = preprocessing.get_aspect_ratio_preserving_size(
            height, width, patch, self._processor.max_soft_tokens * pooling**2, pooling
        )
        return Layout(["<|image>", "<image|>"], [height * width // self._side**2])

    def encode(self, image: Image.Image) -> Tensor:
        return self.forward(image, do_resize=True)

    def try_out(self) -> Tensor:
        return self.forward(Image.new("RGB", (self._side, self._side)), do_resize=False)

    def forward(self, image: Image.Image, do_resize: bool) -> Tensor:
        inputs = self._processor(image, do_resize=do_resize, return_tensors="pt")
        inputs = inputs.to(self.vision_tower.device)  # The tower centres float32 pixels itself.
        # The preprocessor pads to the budget. Without the padding, attention needs no mask.
        is_real = inputs["image_position_ids"][0, :, 0] >= 0
        pooled = self.vision_tower(
            inputs["pixel_values"][:, is_real], inputs["image_position_ids"][:, is_real]
        )
        rows: Tensor = self.embed_vision(pooled.last_hidden_state)
        return rows
