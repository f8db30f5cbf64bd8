"""Turns any image into square 8-bit RGB. The cache and `fedflower predict` share this, so they see the same pixels."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedflower.base.errors import InputError
from fedflower.data.source import Encoded

# Pillow's other formats include some that start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM")


class UnreadableImageError(Exception):
    """Its message is the reason, without the image's name."""


def read_image(path: str | Path, size: int) -> np.ndarray:
    """One file as uint8, size x size x 3."""
    try:
        with quiet_decoders():
            return decode(Path(path), size)
    except UnreadableImageError as error:
        raise InputError(f"Cannot read {path}: {error}. Give a whole image, such as a JPEG or PNG file.") from None


def decode(encoded: Encoded, size: int) -> np.ndarray:
    """Upright, with the shorter side scaled to `size` and the longer one cropped about the centre."""
    with _opened(encoded) as image:
        image.draft("RGB", (2 * size, 2 * size))  # a large JPEG decodes several times faster at a fraction of its size
        image.load()
        with suppress(Exception):  # damaged metadata does not spoil the pixels
            ImageOps.exif_transpose(image, in_place=True)
        rgb = _to_rgb(image)
        return np.asarray(rgb if rgb.size == (size, size) else ImageOps.fit(rgb, (size, size))).copy()


def dimensions(encoded: Encoded) -> tuple[int, int]:
    """Width and height, from the header alone."""
    with _opened(encoded) as image:
        return image.size


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """Pillow warns of odd metadata and large photos, neither of which a user can act on. Not for worker threads."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        yield


@contextmanager
def _opened(encoded: Encoded) -> Iterator[Image.Image]:
    try:
        if isinstance(encoded, np.ndarray):
            yield Image.fromarray(encoded)
            return
        if isinstance(encoded, Path) and not encoded.is_file():
            raise FileNotFoundError("no such file")
        stream = encoded if isinstance(encoded, Path) else io.BytesIO(encoded)
        with Image.open(stream, formats=_available_formats()) as image:
            yield image
    except UnidentifiedImageError:
        raise UnreadableImageError("not an image in a supported format") from None
    except Exception as error:  # decoders raise many types on damaged files
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error).rstrip(".") or "damaged") from None


def _available_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips deep pixels at 255
        pixels = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" else 1 if pixels.max() <= 1 else 255
        image = Image.fromarray(np.rint(pixels.clip(0, white) * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
