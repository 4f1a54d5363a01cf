"""The messages about images: between the API server and a vision tower, and on to the engine.

The tower runs in a transformers worker. After Start and Load, it answers TowerReady or Failed. From
there on it answers each Measure and Encode with an ImageAnswer, in any order. A Measure never waits
for an Encode, and Cancel drops a question that has not been answered.

An image's rows cross to the engine once: KeepRows comes before the first Job that names the image,
and DropRows when the API server's cache evicts it. A job that was sent earlier keeps the rows.
"""

from typing import Literal

import msgspec

from llama_serve.ipc.messages import Cancel, Failed, IpcMessage, Load, Rows, Start


class ImageMarkers(msgspec.Struct, frozen=True):
    """How a family's prompts show an image. Its template writes opening, placeholder, closing."""

    placeholder: str  # what a Layout replaces
    row: str  # the control token whose id the decoder reads in the place of each row
    opening: str = ""
    closing: str = ""

    @property
    def whole(self) -> str:
        return self.opening + self.placeholder + self.closing


class TowerReady(IpcMessage, frozen=True):
    markers: ImageMarkers
    device: str
    row_bytes: int  # of one token's embedding


class Measure(IpcMessage, frozen=True):
    """Check an image file, and find its Layout."""

    id: int
    data: bytes


class Encode(IpcMessage, frozen=True):
    """Run the tower on an image file, for its Rows."""

    id: int
    data: bytes


class Layout(msgspec.Struct, frozen=True, tag=True):
    """An image's place in a prompt: texts[0], runs[0] rows, texts[1], and so on to a last text."""

    texts: list[str]  # They may spell control tokens.
    runs: list[int]
    grid: tuple[int, int] | None = None  # as in PromptImage


class Refusal(msgspec.Struct, frozen=True, tag=True):
    reason: str  # a clause with the image as its subject, such as "is not a PNG, JPEG ... file"
    cause: Literal["image", "server"] = "image"  # The server's failure may pass.


class ImageAnswer(IpcMessage, frozen=True):
    id: int
    result: Layout | Rows | Refusal


ToTower = Start | Load | Measure | Encode | Cancel
FromTower = TowerReady | Failed | ImageAnswer
