"""Gemma 3: every image is stretched to one square, and takes the same number of rows."""

from typing import Any

from PIL import Image
from torch import Tensor
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

from llama_serve.config.settings import Settings
from llama_serve.hf_worker.vision.tower import Tower, build_vision_model, make_contiguous
from llama_serve.ipc.images import ImageMarkers, Layout


class Gemma3Tower(Tower):
    markers = ImageMarkers(placeholder="<start_of_image>", row="<pad>")
    overflows_float16 = True

    def __init__(self, config: Any, preprocessor: dict[str, Any], settings: Settings) -> None:
        super().__init__()
        config.vision_config.vision_use_head = False  # SigLIP's pooled output is not used.
        self.vision_tower = build_vision_model(config)
        self.vision_tower.embeddings.register_forward_hook(make_contiguous)
        self.multi_modal_projector = Gemma3MultiModalProjector(config)
        self._processor: Any = Gemma3ImageProcessorPil(**preprocessor)
        self._num_rows = config.mm_tokens_per_image
        self.largest_size = (config.vision_config.image_size,) * 2
        size = self._processor.size["width"], self._processor.size["height"]
        if size != self.largest_size:
            raise ValueError(f"its preprocessor's size is {size}, its tower's {self.largest_size}")

    def lay_out(self, width: int, height: int) -> Layout:
        return Layout(["\n\n<start_of_image>", "<end_of_image>\n\n"], [self._num_rows])

    def encode(self, image: Image.Image) -> Tensor:
        patches = self.vision_tower(self._preprocess(image)).last_hidden_state
        rows: Tensor = self.multi_modal_projector(patches)
        return rows[0]

    def try_out(self) -> Tensor:
        side = self.vision_tower.config.patch_size
        corner = self._preprocess(Image.new("RGB", (1, 1)))[..., :side, :side]
        patch = self.vision_tower(corner, interpolate_pos_encoding=True).last_hidden_state
        num_patches = self.multi_modal_projector.patches_per_image**2
        rows: Tensor = self.multi_modal_projector(patch.expand(1, num_patches, -1))
        return rows[0]

    def _preprocess(self, image: Image.Image) -> Tensor:
        """As in transformers' Processor, pan and scan is off whatever the config says."""
        inputs = self._processor(image, do_resize=True, do_pan_and_scan=False, return_tensors="pt")
        return self.place(inputs["pixel_values"])
