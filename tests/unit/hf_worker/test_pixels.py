"""Image files as cameras and editors save them, and files that are damaged or too large."""

import random
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from llama_serve.config.limits import MAX_IMAGE_BYTES
from llama_serve.hf_worker.vision.pixels import BadImageError, check_image, read_image
from tests.support.vision_models import image_file, make_image

IMAGE, OTHER = make_image(0, 48, 32), make_image(1, 48, 32)
SHARP = {"quality": 100, "subsampling": 0}
FRAMES = {"save_all": True, "append_images": [OTHER]}
FILES = {
    "png": image_file(IMAGE),
    "animated png": image_file(IMAGE, **FRAMES),
    "jpeg": image_file(IMAGE, "JPEG", **SHARP),
    "progressive jpeg": image_file(IMAGE, "JPEG", progressive=True, **SHARP),
    "cmyk jpeg": image_file(IMAGE.convert("CMYK"), "JPEG", **SHARP),
    "jpeg with a video after it": image_file(IMAGE, "JPEG", **SHARP) + b"ftypmp42" * 9,
    "jpeg with damaged exif": image_file(IMAGE, "JPEG", exif=b"Exif\0\0nonsense", **SHARP),
    "png with damaged exif": image_file(IMAGE, exif=b"Exif\0\0nonsense"),
    "mpo": image_file(IMAGE, "MPO", **FRAMES, **SHARP),
    "webp": image_file(IMAGE, "WEBP", lossless=True),
    "animated webp": image_file(IMAGE, "WEBP", lossless=True, **FRAMES),
    "gif": image_file(IMAGE, "GIF"),
    "animated gif": image_file(IMAGE, "GIF", **FRAMES),
}
WHITE = [255, 255, 255]


def read(data):
    image = read_image(data)
    assert (image.mode, image.size) == ("RGB", check_image(data))
    return np.asarray(image).astype(int)


def png(width, height, depth, colour_type, row, **chunks):
    """A file in any form that the PNG standard allows, with one row of pixels."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"\0" + bytes(row)), "IEND": b""}
    bodies = (name.encode() + bytes(data) for name, data in chunks.items())
    framed = ((len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4) for body in bodies)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_first_frame(name):
    assert np.abs(read(FILES[name]) - np.asarray(IMAGE)).mean() < (8 if "gif" in name else 1)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
def test_images_are_turned_upright(file_format, tmp_path):
    for orientation in range(10):  # 0 and 9 are not defined.
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        IMAGE.save(path := tmp_path / "image", file_format, exif=exif)
        with Image.open(path) as image:
            assert (read(path.read_bytes()) == np.asarray(ImageOps.exif_transpose(image))).all()


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "chunks", "expected"),
    [
        pytest.param(1, 0, [0b0100_0000], {}, [0, 255], id="one bit"),
        pytest.param(8, 0, [9, 70], {"tRNS": [0, 9]}, [255, 70], id="grey, one clear"),
        pytest.param(4, 0, [0x12], {"tRNS": [0, 1]}, [255, 34], id="4-bit grey, one clear"),
        pytest.param(16, 0, [1, 1, 128, 128], {}, [1, 128], id="16-bit grey"),
        pytest.param(16, 0, [1, 1, 1, 2], {"tRNS": [1, 1]}, [255, 1], id="16-bit grey, one clear"),
        pytest.param(8, 4, [0, 0, 0, 128], {}, [255, 127], id="grey and alpha"),
        pytest.param(16, 4, [9, 9, 0, 0, 9, 9, 255, 255], {}, [255, 9], id="16-bit grey and alpha"),
        pytest.param(8, 2, [1, 2, 3] * 2, {"tRNS": [0, 1, 0, 2, 0, 3]}, [255] * 2, id="RGB, clear"),
        pytest.param(16, 2, [1] * 6 + [128] * 6, {}, [1, 128], id="16-bit RGB"),
        pytest.param(8, 6, [0] * 7 + [128], {}, [255, 127], id="RGBA"),
        pytest.param(8, 3, [0, 1], {"PLTE": [0] * 6, "tRNS": [0, 128]}, [255, 127], id="palette"),
    ],
)
def test_each_kind_of_png_is_scaled_and_put_on_white(depth, colour_type, row, chunks, expected):
    pixels = read(png(2, 1, depth, colour_type, row, **chunks))
    assert pixels.tolist() == [[[grey] * 3 for grey in expected]]


@pytest.mark.parametrize("file_format", ["GIF", "WEBP"])
def test_other_formats_transparency_is_white(file_format):
    image = Image.new("RGBA", (2, 1))
    image.putpixel((1, 0), (200, 0, 0, 255))
    assert read(image_file(image, file_format, lossless=True)).tolist() == [[WHITE, [200, 0, 0]]]


def test_a_grey_jpeg_is_grey():
    assert (read(image_file(Image.new("L", (9, 9), 77), "JPEG", **SHARP)) == 77).all()


def resized_jpeg(side):
    at = FILES["jpeg"].index(b"\xff\xc0") + 5
    return FILES["jpeg"][:at] + side.to_bytes(2) * 2 + FILES["jpeg"][at + 4 :]


def with_many_scans(data):
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 1000 + data[-2:]


REFUSED = {
    "empty": (lambda: b"", "is not a readable PNG"),
    "svg": (lambda: b"<svg xmlns='http://www.w3.org/2000/svg'/>", "is not a readable PNG"),
    "bmp": (lambda: image_file(IMAGE, "BMP"), "is not a readable PNG"),
    "tiff": (lambda: image_file(IMAGE, "TIFF"), "is not a readable PNG"),
    "bytes": (lambda: FILES["png"] + bytes(MAX_IMAGE_BYTES), "is larger than 32 MiB"),
    "png pixels": (lambda: png(8000, 8001, 8, 0, []), "more than 64,000,000 pixels"),
    "jpeg pixels": (lambda: resized_jpeg(8001), "more than 64,000,000 pixels"),
    "pillow's own limit": (lambda: resized_jpeg(60_000), "more than 64,000,000 pixels"),
    "strip": (lambda: png(1, 65_536, 8, 0, []), "side of more than 65,535 pixels"),
    "scans": (lambda: with_many_scans(FILES["progressive jpeg"]), "more than 1,000 scans"),
    "checksum": (lambda: FILES["png"][:-13] + b"?" + FILES["png"][-12:], "truncated or damaged"),
}


@pytest.mark.parametrize(("make", "reason"), REFUSED.values(), ids=REFUSED)
def test_what_is_refused_without_decoding(monkeypatch, make, reason):
    data = make()
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("It was decoded."))
    with pytest.raises(BadImageError, match=reason):
        check_image(data)


@pytest.mark.parametrize("name", ["png", "jpeg", "progressive jpeg", "webp", "gif"])
def test_a_truncated_file_is_refused(name):
    for length in range(1, len(FILES[name]) - 12, 97):
        with pytest.raises(BadImageError):
            check_image(FILES[name][:length])


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_refused_or_can_be_read():
    rng, sizes = random.Random(0), []
    for data in [*FILES.values()] * 40:
        damaged = bytearray(data)
        damaged[int(len(data) * rng.random() ** 3)] = rng.randrange(256)  # mostly in the header
        with suppress(BadImageError):
            sizes.append((bytes(damaged), check_image(bytes(damaged))))
    assert 0 < len(sizes) < 40 * len(FILES)
    assert all(read_image(data).size == size for data, size in sizes)
