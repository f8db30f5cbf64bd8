"""Devices that have all the images. tests/studies/test_recommend.py has such a run on real SuperNodes."""

import pytest

from fedflower.base.errors import InputError
from tests.support import in_process
from tests.support.images import write_images

pytestmark = pytest.mark.slow


def test_devices_with_their_own_data_share_one_class_map_and_evaluate(tmp_path):
    own = [{"cat": 5, "dog": 5}, {"dog": 5, "emu": 10}]
    devices = [{"dataset": write_images(tmp_path / str(index), counts, 8)} for index, counts in enumerate(own)]
    settings = {"dataset": "devices", "num-clients": 2, "image-size": 8, "num-server-rounds": 1, "local-epochs": 1}
    with pytest.raises(InputError, match=r"partition-id 1.*unknown class 'emu'"):
        in_process.run(tmp_path / "refused", settings | {"classes": "cat,dog"}, devices=devices)
    run = in_process.run(tmp_path / "run", settings | {"fraction-train": 1.0}, devices=devices)
    held_out = sum(site.images for site in run.scores().sites.values())
    assert (run.info["classes"], run.partition) == (["cat", "dog", "emu"], None)
    assert held_out >= 4 and run.metrics[0]["images_trained"] == 25 - held_out
    assert (run.path / "report.html").exists()
