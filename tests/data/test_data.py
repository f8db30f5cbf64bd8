"""Loading every kind of source. Each image is one flat shade, which identifies it after decoding."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from fedflower.base.errors import InputError
from fedflower.cli.partition import partition
from fedflower.config import Config
from fedflower.data import building, hub, load_dataset, normalization, relabel, source
from fedflower.data.decode import read_image

ROOT = Path(__file__).parents[2]
CIFAR = ROOT.parent / "shared" / "data" / "cifar10"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDFLOWER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "datasets"


@pytest.fixture
def root(tmp_path):
    folder = tmp_path / "mes données [1]"
    folder.mkdir()
    return folder


def load(dataset, **keys):
    return load_dataset(Config.parse({"dataset": str(dataset), "test_share": 0, **keys}))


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


# The embedded set and the cache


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


# Folders


@pytest.mark.parametrize(
    ("paths", "train", "test"),
    [
        ("cat/1.png dog/2019/2.PNG", {0: "cat", 1: "dog"}, None),
        ("Train/cat/1.png Train/dog/2.png VAL/Dog/3.png", {0: "cat", 1: "dog"}, {2: "dog"}),
        ("train/cat/1.png val/cat/2.png test/ant/3.png", {0: "cat"}, {2: "ant"}),
        ("train/cat/1.png val/cat/2.png test/unlabelled.png", {0: "cat"}, {1: "cat"}),
        ("cat/train/1.png cat/test/2.png dog/train/3.png", {0: "cat", 2: "dog"}, {1: "cat"}),
        ("bus/1.png train/2.png", {0: "bus", 1: "train"}, None),
        ("train/bus/1.png train/train/2.png test/train/3.png", {0: "bus", 1: "train"}, {2: "train"}),
        ("zip/set/train/cat/1.png zip/set/test/cat/2.png", {0: "cat"}, {1: "cat"}),
        ("zip/cat/1.png zip/dog/2.png", {0: "cat", 1: "dog"}, None),
        ("zip/cat/1.png zip/dog/2.png cover.png", {0: "cat", 1: "dog"}, None),
        ("cat/1.png cat/._1.png .git/2.png __MACOSX/cat/3.png cat/Thumbs.db notes/a.txt cover.png", {0: "cat"}, None),
    ],
)
def test_folder_layouts(root, paths, train, test):
    write_images(root, paths)
    (root / "empty").mkdir()
    dataset = load(root)
    assert by_shade(dataset, dataset.train) == train
    assert (dataset.test and by_shade(dataset, dataset.test)) == test
    assert set(dataset.classes) == {*train.values(), *(test or {}).values()}


@pytest.mark.parametrize(
    ("paths", "empty"),
    [
        ("c10/cat/1.png c10/dog/2.png c2/dog/3.png", "c3"),
        ("c10/cat/1.png c10/dog/2.png c2/dog/3.png test/dog/4.png", "c3"),
        ("c10/train/cat/1.png c10/train/dog/2.png c2/train/dog/3.png c2/test/dog/4.png", "c3"),
        ("train/c10/cat/1.png train/c10/dog/2.png train/c2/dog/3.png test/c2/dog/4.png", "train/c3"),
    ],
)
def test_a_folder_per_client(root, paths, empty):
    write_images(root, paths)
    (root / empty).mkdir()
    dataset = load(root, partition="natural")
    assert dataset.owner_names == ("c2", "c3", "c10")
    assert owners_by_shade(dataset) == {0: "c10", 1: "c10", 2: "c2"}
    assert by_shade(dataset, dataset.train) == {0: "cat", 1: "dog", 2: "dog"}
    assert "test" not in paths or by_shade(dataset, dataset.test) == {3: "dog"}


def test_holding_out_leaves_each_client_and_class_an_image(root):
    write_images(root, "a/cat/0.png b/dog/0.png " + " ".join(f"c/cat/{number}.png" for number in range(7)))
    dataset = load(root, partition="natural", test_share=0.9)
    assert np.bincount(dataset.owners).tolist() == [1, 1, 1]
    assert sorted(shades(dataset.train) + shades(dataset.test)) == list(range(9))


@pytest.mark.parametrize(
    ("paths", "keys", "message"),
    [
        ("", {}, "no images laid out as CLASS/IMAGE"),
        ("1.png 2.png", {}, "no images laid out"),
        ("train/1.png test/2.png", {}, "no images laid out"),
        ("bus/1.png train/2.png train/old/3.png", {}, "a split or a class"),
        ("cat/1.png dog/2.png", {"partition": "natural"}, "CLIENT/CLASS/IMAGE"),
        ("a/cat/1.png a/dog/2.png b/cat/3.png b/dog/4.png", {}, "set partition = natural"),
    ],
)
def test_unclear_folders_are_refused(root, paths, keys, message):
    write_images(root, paths)
    with pytest.raises(InputError, match=message):
        load(root, **keys)


def test_a_link_that_loops_is_followed_once(root):
    write_images(root, "a/1.png b/2.png")
    (root / "a" / "up").symlink_to(root)
    assert len(load(root).train) == 2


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


def test_a_photo_is_turned_upright_and_cropped_about_its_centre(root):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 12, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    Image.fromarray(pixels).save(root / "turned.png", exif=exif)
    np.testing.assert_array_equal(read_image(root / "turned.png", 8), np.rot90(pixels, -1)[2:10])


# Label tables

CLEAN = "file,label,client\np/1.png,café,x\np/2.png,dog,y\np/3.png,dog,y\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", " ").replace("\n", "\r").encode("cp1252"),
        CLEAN.replace("/", "\\").replace("é", "e\u0301").replace(",", " , ").encode(),
        f"```csv\n{CLEAN}```\n".replace("3.png,dog", "3.png,\uff24og.").encode(),
        CLEAN.partition("\n")[2].encode(),
        f"sep=,\nOur photos,,\nExported,today,\n,,\n{CLEAN}\n# checked\n{CLEAN}".encode(),
        ',Client ID,Class,File name\n0,y,"dog",p/3.png\n1,x,café,./p/1.png\n2,y,dog,p/2.png\n'.encode(),
    ],
)
def test_label_tables_as_people_save_them(root, content):
    write_images(root, "p/1.png p/2.png p/3.png")
    (root / "labels.csv").write_bytes(content)
    dataset = load(root / "labels.csv", partition="natural")
    assert by_shade(dataset, dataset.train) == {0: "café", 1: "dog", 2: "dog"}
    assert owners_by_shade(dataset) == {0: "x", 1: "y", 2: "y"}
    assert load(root, partition="natural").fingerprint == dataset.fingerprint


def test_a_table_with_its_own_columns_splits_and_numbers(root):
    write_images(root, "1.png 2.png 3.png")
    (root / "t.csv").write_text("scan;grade;note;split\n1.png;1.0E+01;a;train\n2.png;2,0;b;Train\n3.png;2;c;val\n")
    with pytest.raises(InputError, match="Set label-column"):
        load(root)
    dataset = load(root, label_column="Grade")
    assert (dataset.classes, by_shade(dataset, dataset.test)) == (("2", "10"), {2: "2"})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "no rows"),
        ("1.png,a\n2.png,\n", "line 3 has no label"),
        ("1.png,a\n2.png,#N/A\n", "line 3 has no label, only '#N/A'"),
        ("1.png,a\n1.png,b\n", "lines 2 and 3 disagree"),
        ("1.png,cat, tabby\n", "line 2 has more cells"),
        ("1.png,a\n9.png,b\n", r"9\.png: no such file"),
        ('1.png,"a\n2.png,b\n', "quote"),
    ],
)
def test_faulty_tables_name_the_line(root, rows, message):
    write_images(root, "1.png 2.png")
    (root / "t.csv").write_text("file,label\n" + rows)
    with pytest.raises(InputError, match=message):
        load(root / "t.csv")


# Parquet and the Hub


def test_parquet_with_text_labels_other_names_and_a_hidden_test_split(root):
    def write(name, images, animals):
        columns = {"scan": list(map(png, images)), "animal": pa.array(animals, pa.string())}
        pq.write_table(pa.table({**columns, "client": [7] * len(images)}), root / name)

    write("train-00000.parquet", [0, 1], ["dog", "cat"])
    write("validation-00000.parquet", [2], ["dog"])
    write("test-00000.parquet", [3], [None])
    dataset = load(root, partition="natural")
    assert (dataset.classes, dataset.owner_names) == (("cat", "dog"), ("7",))
    assert (by_shade(dataset, dataset.train), by_shade(dataset, dataset.test)) == ({0: "dog", 1: "cat"}, {2: "dog"})
    with pytest.raises(InputError, match="Did you mean 'animal'"):
        load(root, label_column="animl")
    write("validation-00000.parquet", [4, 5], ["cat", "cat"])
    assert shades(load(root, partition="natural").test) == [4, 5]
    assert shades(load(root / "validation-00000.parquet").train) == [4, 5]
    (root / "train-00000.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match="as Parquet"):
        load(root)


def test_a_hub_set_keeps_its_class_order_and_is_fetched_once(monkeypatch):
    import datasets

    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=["zebra", "unused", "ant"]))
    images = [{"bytes": png(shade), "path": None} for shade in range(3)]
    table = datasets.Dataset.from_dict({"img": images, "label": [2, 0, -1]}, features)
    asked = []
    monkeypatch.setattr(hub, "_probe", lambda _: False)
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: asked.append(name) or {"train": table, "test": table})
    with pytest.raises(InputError, match="train row 2: no label"):
        load("cifar10")
    dataset = load("cifar10", skip_unreadable=True, test_share=0.5)
    assert (dataset.classes, dataset.train.labels.tolist()) == (("zebra", "unused", "ant"), [2, 0])
    assert asked == [("uoft-cs/cifar10", None)]


class NoSuchRepository(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()


@contextmanager
def hub_port(behaviour):
    if behaviour == "missing":
        with HTTPServer(("127.0.0.1", 0), NoSuchRepository) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            yield server.server_port
            server.shutdown()
        return
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))
        if behaviour == "silent":
            endpoint.listen()
        yield endpoint.getsockname()[1]


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [("closed", "cannot be reached"), ("silent", "cannot be reached"), ("missing", "no such public data set")],
)
def test_hub_faults_are_refused_within_seconds(behaviour, message, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(hub, "PROBE_SECONDS", 0.5 if behaviour == "silent" else 5)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with hub_port(behaviour) as port:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        started = time.monotonic()
        with pytest.raises(InputError, match=f"{message}.*Did you mean 'digits'"):
            load("digitz")
        assert time.monotonic() - started < 10


def test_a_mistyped_path_suggests_its_neighbour(root):
    (root / "photos").mkdir()
    with pytest.raises(InputError, match=r"does not exist\. Did you mean 'photos'"):
        load(root / "fotos")


@pytest.mark.skipif(not CIFAR.is_dir(), reason="needs CIFAR-10 as Parquet in ../shared/data/cifar10")
def test_cifar10_decodes_to_the_files_own_pixels():
    dataset = load(CIFAR / "test.parquet")
    last = pq.read_table(CIFAR / "test.parquet").slice(9999).to_pylist()[0]
    np.testing.assert_array_equal(dataset.train.images[-1], Image.open(io.BytesIO(last["img"]["bytes"])))
    assert (dataset.train.labels[-1], dataset.classes[0]) == (last["label"], "airplane")
    assert np.bincount(dataset.train.labels).tolist() == [1000] * 10
    assert dataset.mean == pytest.approx((0.491, 0.482, 0.447), abs=0.01)


# The command


def test_partition_prints_and_draws_names_as_plain_text(root, tmp_path):
    write_images(root, "north/[red]cat/1.png north/$x^$/2.png south/$x^$/3.png")
    app = typer.Typer()
    app.command()(partition)
    keys = [f"--set={key}" for key in (f"dataset={root}", "partition=natural", "num-clients=2", "test-share=0")]
    shown = CliRunner().invoke(app, [*keys, "--plot", str(tmp_path / "split.png")], catch_exceptions=False).stdout
    assert "[red]cat" in shown
    assert "2 clients, 1 to 2 images each" in shown
    assert (tmp_path / "split.png").read_bytes().startswith(b"\x89PNG")
    summary = json.loads(CliRunner().invoke(app, [*keys, "--json"]).stdout)
    assert (summary["clients"], summary["label_counts"]) == (["north", "south"], [[1, 1], [1, 0]])
