"""Decoding, and the scaling of deep pixels."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import load_dataset, with_stored_range
from fedflower.data.decode import read_image
from tests.support.data_sets import by_shade, load, png, write_images


def test_unreadable_images_are_listed_and_skipped_only_on_request(root):
    write_images(root, "a/1.png b/2.png")
    (root / "a/0.jpg").write_text("<html>")
    (root / "b/0.png").write_bytes(png(5)[:45])
    for _ in ("cold", "warm"):
        with pytest.raises(InputError, match=r"(?s)2 images.*0\.jpg.*0\.png.*skip-unreadable"):
            load(root)
    dataset = load(root, skip_unreadable=True)
    assert by_shade(dataset, dataset.train) == {0: "a", 1: "b"}
    assert len(dataset.skipped) == 2
    with pytest.raises(InputError, match=r"0\.jpg"):
        read_image(root / "a/0.jpg", 8)


@pytest.mark.parametrize(
    ("size", "asked", "expected"),
    [((28, 28), 0, 28), ((224, 224), 0, 224), ((400, 300), 0, 128), ((70, 90), 0, 64), ((9, 5), 0, 32), ((9, 5), 7, 7)],
)
def test_image_size(root, size, asked, expected):
    write_images(root, "a/1.png", size)
    assert load(root, image_size=asked).train.images.shape == (1, expected, expected, 3)


def test_every_pixel_format_becomes_rgb(root):
    palette = Image.new("P", (8, 8), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    cases = {
        "bilevel.png": (Image.new("1", (8, 8), 1), [255] * 3),
        "clear.png": (Image.new("RGBA", (8, 8), (9, 9, 9, 0)), [255] * 3),
        "cmyk.tif": (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), [0, 255, 255]),
        "deep.png": (Image.fromarray(np.full((9, 30), 100 * 257, np.uint16)), [100] * 3),
        "float.tif": (Image.new("F", (8, 8), 0.2), [51] * 3),
        "grey-alpha.png": (Image.new("LA", (8, 8), (7, 255)), [7] * 3),
        "palette.gif": (palette, [10, 20, 30]),
    }
    (root / "a").mkdir()
    for name, (image, _) in cases.items():
        image.save(root / "a" / name)
    images = load(root, image_size=8).train.images
    assert images[:, 4, 4].tolist() == [colour for _, colour in cases.values()]
    np.testing.assert_array_equal(images, [read_image(root / "a" / name, 8) for name in cases])


def test_a_photo_is_turned_upright_and_can_be_cropped_about_its_centre(root):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 12, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    Image.fromarray(pixels).save(root / "turned.png", exif=exif)
    np.testing.assert_array_equal(read_image(root / "turned.png", 8, fit="crop"), np.rot90(pixels, -1)[2:10])


@pytest.mark.parametrize(("height", "width"), [(30, 40), (40, 30), (10, 40)])
def test_the_model_sees_the_whole_photo(root, height, width):
    pixels = np.zeros((height, width, 3), dtype=np.uint8)
    pixels[:4, :4] = pixels[-4:, -4:] = 255
    files = save(root, [pixels])
    expected, top, left = np.full((40, 40, 3), 128), (40 - height) // 2, (40 - width) // 2
    expected[top : top + height, left : left + width] = pixels
    np.testing.assert_array_equal(load(root, image_size=40).train.images[0], expected)
    np.testing.assert_array_equal(read_image(files[0], 40), expected)
    stretched, cropped = (load(root, image_size=40, image_fit=fit).train.images[0] for fit in ("stretch", "crop"))
    assert stretched[[0, -1, 0], [0, -1, -1], 0].tolist() == [255, 255, 0]
    assert cropped.max() == 0


def scan(background, spot, dtype=np.uint16):
    pixels = np.full((16, 16), background, dtype)
    pixels[4:6, 4:6] = spot
    return pixels


def save(root, images):
    """Returns the files, in the order of the training split."""
    (root / "a").mkdir(parents=True, exist_ok=True)
    files = [root / "a" / f"{number}.{'png' if one.dtype.kind == 'u' else 'tif'}" for number, one in enumerate(images)]
    for file, pixels in zip(files, images, strict=True):
        Image.fromarray(pixels).save(file)
    return files


def backgrounds_and_spots(dataset):
    return dataset.train.images[:, [0, 4], [0, 4], 0].tolist()


@pytest.mark.parametrize(
    ("dtype", "values", "pixel_range"),
    [
        (np.uint16, (1040, 1060, 1100), "1040,1100"),
        (np.uint16, (0, 1365, 4095), "0,4095"),
        (np.int32, (-1000, -600, 200), "-1000,200"),
        (np.float32, (-1000, -600, 200), "-1000.0,200.0"),
        (np.float32, (0.001, 0.002, 0.004), "0.001,0.004"),
        (np.float32, (0, 0.5, 1.5), "0.0,1.5"),
    ],
)
def test_deep_images_keep_their_contrast_by_one_scaling(root, dtype, values, pixel_range):
    low, middle, high = values
    files = save(root, [scan(low, high, dtype), scan(low, middle, dtype), scan(middle, high, dtype)])
    dataset = load(root)
    assert backgrounds_and_spots(dataset) == [[0, 255], [0, 85], [85, 255]]
    assert dataset.pixel_range == pixel_range and pixel_range in dataset.notes[0]
    np.testing.assert_array_equal(dataset.train.images, [read_image(file, 16, pixel_range) for file in files])


def test_hot_pixels_and_padding_do_not_flatten_the_rest(root):
    noise = np.random.default_rng(0).integers(0, 10, (70, 16, 16))
    images = (scan(30_000, 30_060) + noise).astype(np.uint16)
    images[:, -2:], images[3, 9, 9], images[69, 9, 9] = 0, 65535, 50_000
    save(root, images)
    assert all(spot - background > 15 for background, spot in backgrounds_and_spots(load(root)))


def test_gaps_in_float_images_are_black(root):
    pixels = scan(20, 30, np.float32)
    pixels[8], pixels[9:12] = np.nan, -9999
    save(root, [pixels])
    dataset = load(root)
    assert backgrounds_and_spots(dataset) == [[0, 255]]
    assert not dataset.train.images[0, 8:12].any()


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([scan(10_000, 50_000)], [[39, 195]]),
        ([scan(257, 3 * 257)], [[1, 3]]),
        ([scan(0.2, 0.8, np.float32)], [[51, 204]]),
        ([scan(10, 200, np.float32), scan(0, 1, np.float32)], [[10, 200], [0, 1]]),
    ],
)
def test_images_that_fill_their_type_keep_its_range(root, images, expected):
    save(root, images)
    assert backgrounds_and_spots(load(root)) == expected
    assert (
        backgrounds_and_spots(load_dataset(Config(dataset=str(root)).replace(test_share=0), is_part=True)) == expected
    )


def deep_colour_png(pixels):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", 16, 16, 16, {2: 4, 3: 2, 4: 6}[pixels.shape[2]], 0, 0, 0)
    lines = pixels.astype(">u2").reshape(16, -1).view(np.uint8)
    data = b"".join(b"\2" + line.tobytes() for line in np.diff(lines, axis=0, prepend=np.uint8(0)))  # the Up filter
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(data)) + chunk(b"IEND", b"")


def deep_colour_tiff(pixels, order, compression):
    data = pixels.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if compression == 8 else data
    tags = {256: 16, 257: 16, 258: 16, 259: compression, 262: 2, 273: 122, 277: 3, 278: 16, 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 9) + entries + bytes(4) + data


@pytest.mark.parametrize("kind", ["rgb", "rgba", "grey-alpha", ("<", 1), (">", 1), ("<", 8), (">", 8)])
def test_16_bit_colour_keeps_its_contrast(root, kind):
    channels, opaque = [scan(1040, 1100), scan(1060, 1100), scan(1100, 1040)], scan(65535, 65535)
    channels = {"rgba": [*channels, opaque], "grey-alpha": [channels[0], opaque]}.get(kind, channels)
    pixels = np.stack(channels, axis=2)
    (root / "a").mkdir()
    (root / "a/1.png").write_bytes(
        deep_colour_png(pixels) if isinstance(kind, str) else deep_colour_tiff(pixels, *kind)
    )
    expected = [[0] * 3, [255] * 3] if kind == "grey-alpha" else [[0, 85, 255], [255, 255, 0]]
    assert load(root).train.images[0, [0, 4], [0, 4]].tolist() == expected
    assert np.unique(load(root, pixel_range="full").train.images).tolist() == [4]


def test_mixed_depths_are_named_and_mixed_units_refused(root):
    save(root, [scan(1040, 1100), scan(7, 9, np.uint8)])
    dataset = load(root)
    assert backgrounds_and_spots(dataset) == [[0, 255], [7, 9]]
    assert "1 image, with 8 bits" in dataset.notes[0]
    save(root, [scan(1040, 1100), scan(7, 9, np.uint8), scan(0.1, 0.9, np.float32)])
    with pytest.raises(InputError, match=r"different units.*pixel-range"):
        load(root)


def test_a_device_takes_the_runs_scaling_and_chooses_none(root, tmp_path, cache):
    save(root, [scan(1000, 1255)])
    save(tmp_path / "device", [scan(1040, 1100)])
    server = load(root)
    assert load(root, pixel_range=server.pixel_range).fingerprint == server.fingerprint
    assert len(list(cache.glob("*/manifest.json"))) == 1
    device = Config.parse({"dataset": str(tmp_path / "device"), "test-share": 0})
    with pytest.raises(InputError, match=r"span 1040,1100.*Set pixel-range"):
        load_dataset(device, is_part=True)
    shared = with_stored_range(device, {"pixel_range": server.pixel_range})
    assert backgrounds_and_spots(load_dataset(shared, is_part=True)) == [[40, 100]]
    older = load_dataset(with_stored_range(device, {}), is_part=True)
    assert backgrounds_and_spots(older) == [[4, 4]] and "almost no contrast" in older.notes[1]


@pytest.mark.parametrize("value", ["4095", "9,1", "a,b", "0,inf", "1,2,3"])
def test_a_faulty_range_is_refused(value):
    with pytest.raises(InputError, match="such as 0,4095"):
        Config.parse({"pixel-range": value})
