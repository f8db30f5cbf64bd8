"""Small data sets. Each image is one flat shade, which identifies it after decoding."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from fedflower.config import Config
from fedflower.data import load_dataset
from fedflower.data.owners import with_partition


def load(dataset, **keys):
    """Every data set that a test loads must account for all its rows."""
    loaded = load_dataset(Config.parse({"dataset": str(dataset), "test_share": 0, **keys}))
    assert loaded.reading.rows == len(loaded.train) + len(loaded.test or ()) + len(loaded.skipped)
    assert sum(loaded.reading.left_out.values()) == len(loaded.skipped)
    return loaded


def load_unaided(root, **keys):
    """As a run reads it that names no partition."""
    config = with_partition(Config.parse({"dataset": str(root), "test-share": 0, **keys}))
    return load(root, **keys | {"partition": config.partition})


def png(shade, size=(8, 8)):
    stream = io.BytesIO()
    Image.new("L", size, shade).save(stream, "PNG")
    return stream.getvalue()


def write_images(root, paths, size=(8, 8)):
    """The first has the shade 0, the next 1, and so on."""
    for shade, path in enumerate(paths.split()):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(png(shade, size))


def shades(split):
    return split.images[:, 0, 0, 0].tolist()


def by_shade(dataset, split):
    return {shade: dataset.classes[label] for shade, label in zip(shades(split), split.labels, strict=True)}


def owners_by_shade(dataset):
    return {shade: dataset.owner_names[at] for shade, at in zip(shades(dataset.train), dataset.owners, strict=True)}


def contents(dataset):
    """The class of each shade, for the training and the test images."""
    return by_shade(dataset, dataset.train), dataset.test and by_shade(dataset, dataset.test)


def owners_of_test_images(dataset):
    owners = zip(shades(dataset.test), dataset.test_owners, strict=True)
    return {shade: dataset.owner_names[at] if at >= 0 else None for shade, at in owners}


def write_parquet(file, shades, **columns):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"image": list(map(png, shades)), **columns}), file)
