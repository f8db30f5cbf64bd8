"""Turns any image into square 8-bit RGB. The cache and `fedflower predict` share this, so they see the same pixels."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image, ImageOps, UnidentifiedImageError

from fedflower.base.errors import InputError
from fedflower.config.keys.data import AUTO_RANGE, FULL_RANGE
from fedflower.data.pixels import SIXTEEN_BITS, USUAL_RANGES, Extent, choose_range, measure, to_bytes
from fedflower.data.source import Encoded, Unavailable

# Pillow's other formats include some that start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM")
PADDING_GREY = 128


class Decoding(NamedTuple):
    """The values of `image-size`, `image-fit` and `pixel-range`."""

    size: int
    fit: str
    pixel_range: str


class Decoded(NamedTuple):
    pixels: np.ndarray
    extent: Extent | None
    """The values of an image that has more than 8 bits."""
    original: int
    """A hash of the picture that depends neither on its name and metadata, nor on the decoding."""


class UnreadableImageError(Exception):
    """Its message is the reason, without the image's name."""


def read_image(path: str | Path, size: int, pixel_range: str = FULL_RANGE, fit: str = "pad") -> np.ndarray:
    """One file as uint8, size x size x 3. `pixel_range` is that of the set which the image joins."""
    try:
        with quiet_decoders():
            pixels, extent, _ = decode(Path(path), Decoding(size, fit, pixel_range))
    except UnreadableImageError as error:
        raise InputError(f"Cannot read {path}: {error}. Give a whole image, such as a JPEG or PNG file.") from None
    if extent and pixel_range != FULL_RANGE:
        spans = f"Cannot read {path}: its values span {extent.lowest:g} to {extent.highest:g}"
        remedy = "Convert it as the run's images were converted, or give its black and white as --pixel-range LOW,HIGH."
        if pixel_range == AUTO_RANGE and choose_range([extent]) not in USUAL_RANGES:
            raise InputError(f"{spans}, and the run records no scaling for such images. {remedy}")
        if pixel_range != AUTO_RANGE and extent.lowest < extent.highest and not np.ptp(pixels):
            raise InputError(f"{spans}, and the run's pixel-range = {pixel_range} leaves it blank. {remedy}")
    return pixels


def decode(encoded: Encoded, decoding: Decoding) -> Decoded:
    size, fit, pixel_range = decoding
    deep = encoded if isinstance(encoded, np.ndarray) and encoded.dtype != np.uint8 else None
    with _opened(encoded if deep is None else to_bytes(deep, pixel_range)) as image:
        original = _compressed_picture(image)
        image.draft("RGB", (2 * size, 2 * size))  # a large JPEG decodes several times faster at a fraction of its size
        has_deep_colour = _has_deep_colour(image)
        _load_upright(image)
        if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips deep pixels at 255
            image = Image.fromarray(to_bytes(deep := np.asarray(image), pixel_range))
        elif has_deep_colour:
            channels = np.array(image)
            deep = channels[..., :3].astype(np.uint16) << 8 | _low_bytes(encoded)
            if pixel_range not in (AUTO_RANGE, FULL_RANGE, SIXTEEN_BITS):
                channels[..., :3] = to_bytes(deep, pixel_range)
                image = Image.fromarray(channels)
        rgb = _to_rgb(image)
        original = original or (rgb if deep is None else deep).tobytes()
        pixels = np.array(rgb if rgb.size == (size, size) else _square(rgb, size, fit))
        return Decoded(pixels, None if deep is None else measure(deep), xxhash.xxh3_64_intdigest(original))


def _compressed_picture(image: Image.Image) -> bytes:
    """What follows a JPEG's headers, where Pillow has stopped reading. Its pixels may be decoded at a fraction only."""
    stream = getattr(image, "fp", None)
    return stream.read() if stream and image.format in ("JPEG", "MPO") else b""


def _square(image: Image.Image, size: int, fit: str) -> Image.Image:
    if fit == "crop":
        return ImageOps.fit(image, (size, size))
    if fit == "stretch":
        return image.resize((size, size))
    width, height = (max(1, round(side * size / max(image.size))) for side in image.size)
    square = Image.new("RGB", (size, size), (PADDING_GREY,) * 3)
    square.paste(image.resize((width, height)), ((size - width) // 2, (size - height) // 2))
    return square


def dimensions(encoded: Encoded) -> tuple[int, int]:
    """Width and height, from the header alone."""
    if isinstance(encoded, np.ndarray):  # Pillow opens no colour image of floats
        return encoded.shape[1], encoded.shape[0]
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
        if isinstance(encoded, Unavailable):
            raise OSError(encoded.reason)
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


def _load_upright(image: Image.Image) -> None:
    image.load()
    with suppress(Exception):  # damaged metadata does not spoil the pixels
        ImageOps.exif_transpose(image, in_place=True)


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _has_deep_colour(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", None)
    return bool(tiles and re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", _raw_mode(tiles[0])))


def _low_bytes(encoded: Encoded) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one."""
    opened: Any
    with _opened(encoded) as opened:
        channels, _, order = _raw_mode(opened.tile[0]).partition(";16")
        is_little = order == "L" or (order == "N" and sys.byteorder == "little")
        # Grey with alpha has no such mode, but its four bytes can be read as four channels.
        mode = "RGBA" if channels == "LA" else f"{channels};16{'B' if is_little else 'L'}"
        opened.tile = [
            tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode) for tile in opened.tile
        ]
        _load_upright(opened)
        return np.asarray(opened)[..., [1, 1, 1] if channels == "LA" else [0, 1, 2]]


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
