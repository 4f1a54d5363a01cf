"""Reads a client's image file as a viewer would show it: upright, in RGB, and on white."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from llama_serve.config.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from llama_serve.errors import first_line

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow opens a camera's MPO file as a JPEG.
MAX_SIDE = 65_535  # JPEG's and GIF's own. Resizing a longer strip would take gigabytes.
TOO_MANY_PIXELS = f"has more than {MAX_IMAGE_PIXELS:,} pixels"
# Each scan of a progressive JPEG is a pass over all pixels, however few its bytes. Ten are usual.
START_OF_SCAN, MAX_SCANS = b"\xff\xda", 1000
PNG_DEPTH_OFFSET = 24  # of the byte in a PNG's header that gives the bits of a sample

# What makes an image upright, by its EXIF orientation. From 5 on, the sides change places.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImageError(Exception):
    """The message is a clause with the image as its subject, as in `Refusal`."""


def check_image(data: bytes) -> tuple[int, int]:
    """Return the upright width and height of a file that `read_image` can read."""
    with _opened(data) as image:
        image.verify()  # a PNG's checksums, which decoding ignores
    with _opened(data) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # A JPEG then decodes at an eighth of its size.
        image.load()
        return (height, width) if _orientation(image) >= 5 else (width, height)


def read_image(data: bytes) -> Image.Image:
    """Decode the file's first frame."""
    with _opened(data) as image:
        image.load()
        if image.format == "PNG" and image.mode == "L" and "transparency" in image.info:
            # Pillow scales greys of 2 and 4 bits to 8, but not the one that stands for clear.
            white = 2 ** data[PNG_DEPTH_OFFSET] - 1
            image.info["transparency"] = (image.info["transparency"] & white) * 255 // white
        turn, flat = TURNS.get(_orientation(image)), _on_white(image)
        return flat if turn is None else flat.transpose(turn)


@contextmanager
def _opened(data: bytes) -> Iterator[ImageFile.ImageFile]:
    """Read the header, and hold it to the limits. Any failure in the block is the image's."""
    if len(data) > MAX_IMAGE_BYTES:
        raise BadImageError(f"is larger than {MAX_IMAGE_BYTES // 2**20} MiB")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise BadImageError(TOO_MANY_PIXELS)
        if max(image.size) > MAX_SIDE:
            raise BadImageError(f"has a side of more than {MAX_SIDE:,} pixels")
        if image.format in ("JPEG", "MPO") and data.count(START_OF_SCAN) > MAX_SCANS:
            raise BadImageError(f"is a JPEG file of more than {MAX_SCANS:,} scans")
        yield image
    except (BadImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise BadImageError("is not a readable PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise BadImageError(TOO_MANY_PIXELS) from None
    except Exception as error:  # Pillow meets damage with errors of every kind.
        raise BadImageError(f"is truncated or damaged ({first_line(error)})") from None


def _orientation(image: Image.Image) -> int:
    """Viewers ignore EXIF data that is damaged, where Pillow's `exif_transpose` fails."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return int(orientation) if orientation in TURNS else 1


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # Pillow would clip 16-bit grey to 255, and not scale it.
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image.convert("RGB")
    image, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white
