"""The embedded set, the cache, and finding a source."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import building, normalization, relabel, source
from fedflower.data import cache as data_cache
from tests.support import ROOT
from tests.support.data_sets import by_shade, load, png, shades, write_images, write_parquet


def test_digits_are_scikit_learns_with_a_stratified_fixed_test_share():
    from sklearn.datasets import load_digits

    digits, dataset = load_digits(), load("digits", test_share=0.2)
    expected = zip(np.rint(digits.data / 16 * 255).tolist(), digits.target, strict=True)
    found = [
        pair
        for split in (dataset.train, dataset.test)
        for pair in zip(split.images[..., 1].reshape(-1, 64).tolist(), split.labels, strict=True)
    ]
    assert sorted(found) == sorted(expected)
    assert np.bincount(dataset.test.labels) == pytest.approx(0.2 * np.bincount(digits.target), abs=0.5)
    assert dataset.mean == pytest.approx((dataset.train.images / 255).mean(axis=(0, 1, 2)))
    assert dataset.std == pytest.approx((dataset.train.images / 255).std(axis=(0, 1, 2)))
    assert not dataset.train.images.flags.writeable
    assert load("digits", test_share=0.2, seed=5).fingerprint == dataset.fingerprint
    assert load("digits").test is None


def test_a_warm_cache_needs_only_numpy(root):
    pq.write_table(pa.table({"image": [png(1)], "label": ["a"]}), root / "one.parquet")
    names = ["digits", str(root)]
    for name in names:
        load(name)
    script = f"""
import sys
from fedflower.config import Config
from fedflower.data import load_dataset
for name in {names!a}:
    load_dataset(Config.parse({{"dataset": name, "test-share": 0}}))
print(*{{"torch", "datasets", "sklearn", "pandas", "PIL", "pyarrow", "huggingface_hub"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == ""


def test_the_fingerprint_follows_content_and_not_the_path(root, tmp_path):
    write_images(root, "a/1.png b/2.png")
    first = load(root).fingerprint
    assert load(shutil.copytree(root, tmp_path / "copy")).fingerprint == first
    before = (root / "a/1.png").stat()
    (root / "a/1.png").write_bytes(png(9))
    os.utime(root / "a/1.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    repainted = load(root)
    assert shades(repainted.train) == [9, 1]
    (root / "b").rename(root / "c")
    assert len({first, repainted.fingerprint, load(root).fingerprint}) == 3


@pytest.mark.parametrize("name", ["train.images", "train.labels", "manifest.json"])
@pytest.mark.parametrize("damage", ["removed", "cut", "overwritten"])
def test_a_damaged_cache_is_rebuilt(root, cache, name, damage):
    write_images(root, "a/1.png b/2.png")
    load(root)
    (file,) = cache.glob(f"*/{name}")
    content = file.read_bytes()
    file.unlink()
    if damage != "removed":
        file.write_bytes(content[:-8] if damage == "cut" else content.replace(b'"b"', b'"x"').replace(b"\1", b"\7"))
        os.utime(file, (1, 1))
    dataset = load(root)
    assert by_shade(dataset, dataset.train) == {0: "a", 1: "b"}


def test_simultaneous_loads_decode_once(root, monkeypatch):
    write_images(root, "a/1.png b/2.png")
    calls, write_arrays = [], building.write_arrays
    monkeypatch.setattr(building, "write_arrays", lambda *arguments: calls.append(1) or write_arrays(*arguments))
    with ThreadPoolExecutor(4) as pool:
        assert len({dataset.fingerprint for dataset in pool.map(load, [root] * 4)}) == 1
    assert len(calls) == 1


def test_a_full_disk_and_the_limits_are_refused_and_leave_nothing(root, cache, monkeypatch):
    write_images(root, "a/1.png b/2.png")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match="FEDFLOWER_CACHE"):
        load(root)
    monkeypatch.setattr(source, "MAX_CLASSES", 1)
    with pytest.raises(InputError, match="more than 1 classes"):
        load(root)
    assert not any(path.is_dir() for path in cache.iterdir())


def test_relabel_maps_by_name(root):
    write_images(root, "train/Dog/1.png train/fox/2.png test/fox/3.png")
    dataset = relabel(load(root), ["fox", "cat", "dog"])
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([2, 0], [0])
    with pytest.raises(InputError, match="'fox'"):
        relabel(load(root), ["cat", "dog"])


def test_normalization_never_divides_by_zero(root):
    write_images(root, "a/1.png")
    assert normalization(Config(), load(root)) == ((0, 0, 0), (1, 1, 1))
    assert normalization(Config(), None) == ((0.5,) * 3, (0.5,) * 3)
    assert normalization(Config.parse({"normalization": "imagenet"}), None)[1] == (0.229, 0.224, 0.225)


def test_a_mistyped_path_suggests_its_neighbour(root):
    (root / "photos").mkdir()
    with pytest.raises(InputError, match=r"does not exist\. Did you mean 'photos'"):
        load(root / "fotos")


def test_an_entry_of_an_older_reader_is_not_used(root, monkeypatch):
    write_parquet(root / "all.parquet", range(3), label=list("aba"), split=["train", "train", "test"])
    with monkeypatch.context() as older:
        older.setattr(data_cache, "FORMAT_VERSION", 1)
        older.setattr("fedflower.data.readers.columns.split_column", lambda *_: None)
        assert load(root).test is None
    assert shades(load(root).test) == [2]


def test_the_cache_lies_where_the_xdg_rules_say(monkeypatch, tmp_path):
    monkeypatch.delenv("FEDFLOWER_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert data_cache.cache_folder() == tmp_path / "fedflower"
