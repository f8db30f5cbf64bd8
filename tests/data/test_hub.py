"""Sets from the Hub, with stand-ins for its downloads."""

import socket
import threading
import time
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pytest

from fedflower.base.errors import InputError
from fedflower.data.readers import hub
from tests.support.data_sets import contents, load, png, shades


def test_a_hub_set_keeps_its_class_order_and_is_fetched_once(monkeypatch):
    import datasets

    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=["zebra", "unused", "ant"]))
    images = [{"bytes": png(shade), "path": None} for shade in range(3)]
    table = datasets.Dataset.from_dict({"img": images, "label": [2, 0, -1]}, features)
    asked = []
    monkeypatch.setattr(hub, "_probe", lambda _: False)
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: asked.append(name) or {"train": table})
    with pytest.raises(InputError, match="train row 2: no label"):
        load("cifar10")
    dataset = load("cifar10", skip_unreadable=True)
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


def serve(monkeypatch, **splits):
    """Each split is a list of image cells. Returns the calls of load_dataset."""
    import datasets

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["a", "b"]))
    tables = {
        name: datasets.Dataset(
            pa.table({"image": cells, "label": [row % 2 for row in range(len(cells))]}).cast(features.arrow_schema)
        )
        for name, cells in splits.items()
    }
    calls = []
    monkeypatch.setattr(hub, "_probe", lambda _: False)
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, **more: calls.append((*name, more)) or tables)
    return calls


def embedded(*shades):
    return [{"bytes": png(shade), "path": None} for shade in shades]


def test_a_revision_is_pinned_and_cached_apart(monkeypatch):
    calls = serve(monkeypatch, train=embedded(0, 1))
    for name in ("cifar10", "cifar10@v1.0", "me/set:small@refs/pr/3", "me/set@abc123:small", "cifar10@v1.0"):
        load(name)
    assert calls == [
        ("uoft-cs/cifar10", None, {}),
        ("uoft-cs/cifar10", None, {"revision": "v1.0"}),
        ("me/set", "small", {"revision": "refs/pr/3"}),
        ("me/set", "small", {"revision": "abc123"}),
    ]


def test_every_split_is_used_or_listed(monkeypatch):
    serve(monkeypatch, train=embedded(0, 1), validation=embedded(2), test=embedded(3, 4), test_hard=embedded(5, 6))
    assert load("me/set").reading.left_out == {"in the unused validation split": 1, "in the unused test_hard split": 2}
    assert shades(load("me/set", test_split="test_hard").test) == [5, 6]


def test_a_zip_file_on_the_hub_is_downloaded_once(root, monkeypatch):
    import huggingface_hub

    with zipfile.ZipFile(root / "all.zip", "w") as archive:
        for shade in range(40):
            archive.writestr(f"{shade}.png", png(shade))
    paths = (f"zip://{shade}.png::hf://datasets/me/set@abc/data/all.zip" for shade in range(40))
    serve(monkeypatch, train=[{"bytes": None, "path": path} for path in paths])
    asked = []

    def download(*names, **options):
        asked.append((*names, options))
        if len(asked) == 1:
            raise ConnectionError("reset")
        return root / "all.zip"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(InputError, match=r"Cannot download .*reset"):
        load("me/set")
    assert shades(load("me/set").train) == list(range(40))
    assert asked == [("me/set", "data/all.zip", {"repo_type": "dataset", "revision": "abc"})] * 2


def test_a_zip_file_as_the_library_reads_it(tmp_path, monkeypatch):
    import datasets

    (tmp_path / "set").mkdir()
    with zipfile.ZipFile(tmp_path / "set/photos.zip", "w") as archive:
        archive.writestr("metadata.csv", "file_name,label\n0.png,cat\n1.png,dog\n2.png,cat\n")
        for shade in range(3):
            archive.writestr(f"{shade}.png", png(shade))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    tables = datasets.load_dataset(str(tmp_path / "set"), cache_dir=str(tmp_path / "library"))
    assert tables["train"].data["image"][0]["path"].as_py().startswith("zip://")
    monkeypatch.setattr(hub, "_probe", lambda _: False)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: tables)
    assert contents(load("me/set")) == ({0: "cat", 1: "dog", 2: "cat"}, None)
