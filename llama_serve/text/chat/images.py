"""Images in a prompt: the tokens that frame each one, and the places that its rows will take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llama_serve.ipc.images import ImageMarkers, Layout
from llama_serve.ipc.messages import PromptImage
from llama_serve.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Image:
    """An image that the model's vision tower has measured, and so can encode."""

    digest: bytes
    read: Callable[[], bytes]  # returns its file
    layout: Layout


class PlacedImage(NamedTuple):
    image: Image
    spans: list[tuple[int, int]]  # as in PromptImage

    def moved(self, num_tokens: int) -> "PlacedImage":
        return self._replace(spans=[(a + num_tokens, b + num_tokens) for a, b in self.spans])

    def describe(self) -> PromptImage:
        return PromptImage(self.image.digest, self.spans, self.image.layout.grid)


def encode_with_images(
    tokenizer: Tokenizer,
    texts: Sequence[str],  # before each image, and after the last
    images: Sequence[Image],
    markers: ImageMarkers,
    needs_bos: bool,
) -> tuple[list[int], list[PlacedImage]]:
    """Return a prompt's tokens, with the row marker's id for each row of an image."""
    tokens: list[int] = []
    placed, pending = [], texts[0]  # A layout's ends may merge with the text around it.
    for image, following in zip(images, texts[1:], strict=True):
        spans = []
        for text, num_rows in zip(image.layout.texts, image.layout.runs, strict=False):
            lead, pending = tokenizer.encode(pending + text), ""
            tokens += tokenizer.with_bos(lead) if needs_bos and not tokens else lead
            spans.append((len(tokens), len(tokens) + num_rows))
            tokens += [tokenizer.markers[markers.row]] * num_rows
        placed.append(PlacedImage(image, spans))
        pending = image.layout.texts[-1] + following
    return tokens + tokenizer.encode(pending), placed
