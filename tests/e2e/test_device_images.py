"""Devices scale their 16-bit images as the server scales its own."""

import numpy as np
from PIL import Image

from fedflower.config import Config
from fedflower.data import load_dataset
from fedflower.runs.checkpoint import Checkpoint
from tests.support import in_process


def write_scans(folder, low, high, dtype=np.uint16):
    for name, corner in (("left", 0), ("right", 4)):
        (folder / name).mkdir(parents=True)
        for row in range(5):
            pixels = np.full((8, 8), low, dtype)
            pixels[row : row + 3, corner : corner + 4] = high
            Image.fromarray(pixels).save(folder / name / f"{row}.png")
    return str(folder)


def test_devices_take_the_servers_pixel_range(tmp_path):
    spans = [(40, 100), (10, 200)]
    own = [{"dataset": write_scans(tmp_path / str(low), 1000 + low, 1000 + high)} for low, high in spans]
    settings = {"num-clients": 2, "fraction-train": 1.0, "num-server-rounds": 1, "local-epochs": 1, "report": False}
    settings["dataset"] = write_scans(tmp_path / "server", 1000, 1255)
    run = in_process.run(tmp_path / "run", settings, devices=own)
    assert (run.info["pixel_range"], run.metrics[0]["images_trained"]) == ("1000,1255", 20)
    # That range takes 1000 from each value, so the devices must hold these 8-bit images.
    copies = (write_scans(tmp_path / f"copy-{low}", low, high, np.uint8) for low, high in spans)
    expected = [load_dataset(Config.parse({"dataset": copy, "test-share": 0})).fingerprint for copy in copies]
    assert Checkpoint.read(run.path).device_fingerprints == dict(enumerate(expected))
