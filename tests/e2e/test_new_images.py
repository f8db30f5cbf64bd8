"""Whole runs are scored only on images that they have not trained on."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

from fedflower.analysis import evaluate
from fedflower.base.errors import InputError
from fedflower.runs.tally import Tally
from tests.support import in_process
from tests.support.noise import save_noise
from tests.support.real_flower import fedflower, finished

BRIEF = {"num-server-rounds": 1, "local-epochs": 1, "report": False}


def write_sites(root, numbers=range(240), names=("x", "y")):
    for number in numbers:
        site = number % 2
        save_noise(root / "ab"[site] / "images" / names[number // 2 % 2] / f"{number}.png", number, shape=(8, 12))
    return str(root)


@pytest.fixture(scope="module")
def run(flower, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    settings = BRIEF | {"dataset": write_sites(folder / "sites"), "validation-share": 0.1}
    return finished(flower.run_all(folder, {"run": settings})["run"])


def test_labels_that_mean_nothing_score_chance_though_lesions_and_copies_recur(flower, tmp_path):
    rows = ["file,label,lesion_id"]
    for number in range(560):
        save_noise(tmp_path / "lesions" / f"{number}.png", number, like=number // 7)
        rows.append(f"{number}.png,{number // 7 % 2},L{number // 7}")
    (tmp_path / "lesions" / "labels.csv").write_text("\n".join(rows))
    settings = {"dataset": str(tmp_path / "lesions"), "num-clients": 2, "partition": "iid", "num-server-rounds": 6}
    settings |= {"test-share": 0.4, "report": False}
    outcomes = flower.run_all(tmp_path, {"apart": settings, "leaking": settings | {"group-column": "none"}})
    apart, leaking = (finished(outcome).accuracy()["final"] for outcome in outcomes.values())
    assert leaking > 0.95 and 0.25 < apart < 0.75


def test_evaluate_leaves_out_what_the_run_trained_on(run, tmp_path):
    own = run.scores().sites[0]
    shutil.copytree(f"{run.config.dataset}/a", tmp_path / "a")
    done = fedflower("evaluate", run.path, "--dataset", tmp_path / "a", "--json")
    scored = json.loads(done.stdout)
    assert (scored["images"], scored["trained_images"]) == (own.images, 120 - own.images)
    assert scored["accuracy"] == pytest.approx(own.accuracy)
    assert f"Left out {120 - own.images} of 120 images" in done.stderr

    write_sites(tmp_path, range(1000, 1020, 2))
    assert len(evaluate(run, tmp_path / "a").labels) == own.images + 10


def test_the_record_outlasts_the_data_and_a_private_run_keeps_none(tmp_path):
    settings = BRIEF | {"dataset": write_sites(tmp_path / "sites", range(40))}
    plain = in_process.run(tmp_path / "plain", settings)
    private = in_process.run(tmp_path / "private", settings | {"dp-level": "image"})
    held_out = plain.info["data"]["test_images"]
    assert not (private.path / "trained-images.npy").exists()
    assert len(evaluate(private, tmp_path / "sites").labels) == held_out
    (tmp_path / "sites").rename(tmp_path / "moved")
    assert len(evaluate(plain, tmp_path / "moved").labels) == held_out
    assert "cannot be left out" in evaluate(private, tmp_path / "moved").notes[-1]


def test_a_warm_start_on_more_photos_is_scored_on_none_that_it_knows(run, tmp_path):
    settings = BRIEF | {"dataset": write_sites(tmp_path / "more", range(270))}
    settings |= {"init-weights": str(run.path / "model.safetensors")}
    warm = in_process.run(tmp_path / "warm", settings)
    assert 0 <= warm.info["data"]["test_images"] - run.info["data"]["test_images"] <= 30
    with pytest.raises(InputError, match=r"has trained on \d+ of these \d+ test images.*test-share = 0.2"):
        in_process.run(tmp_path / "wider", settings | {"test-share": 0.5})


def test_a_warm_start_from_the_earlier_split_must_keep_that_split(tmp_path):
    settings = BRIEF | {"dataset": write_sites(tmp_path / "sites") + "/a/images", "num-clients": 2}
    earlier = in_process.run(tmp_path / "earlier", settings | {"rules-version": 1, "image-fit": "crop"})
    settings |= {"init-weights": str(earlier.path / "model.safetensors")}
    with pytest.raises(InputError, match="Set rules-version = 1"):
        in_process.run(tmp_path / "refused", settings)
    assert in_process.run(tmp_path / "kept", settings | {"rules-version": 1}).status == "finished"


def devices_at(root):
    return [{"dataset": str(root / site), "state-dir": str(root.with_name("state") / site)} for site in "ab"]


def test_devices_split_as_a_simulation_does_and_evaluate_knows_their_folders(run, tmp_path):
    write_sites(tmp_path / "sites")
    settings = BRIEF | {"dataset": "devices", "num-clients": 2, "validation-share": 0.1}
    on_devices = in_process.run(tmp_path / "run", settings, devices=devices_at(tmp_path / "sites"))
    images = [[score.images for score in each.scores().sites.values()] for each in (run, on_devices)]
    assert images[0] == images[1]
    assert len(evaluate(on_devices, tmp_path / "sites" / "b").labels) == images[0][1]
    assert len(evaluate(on_devices, tmp_path / "sites").labels) == sum(images[0])


def test_devices_share_a_class_that_they_spell_otherwise_and_a_near_miss_is_refused(tmp_path):
    write_sites(tmp_path / "sites", range(0, 40, 2), ("No Tumor", "glioma"))
    write_sites(tmp_path / "sites", range(1, 40, 2), ("no_tumor", "gliomas"))
    settings, devices = BRIEF | {"dataset": "devices", "num-clients": 2}, devices_at(tmp_path / "sites")
    with pytest.raises(InputError, match="'glioma' and 'gliomas' may be one class"):
        in_process.run(tmp_path / "refused", settings, devices=devices)
    joined = in_process.run(tmp_path / "run", settings | {"class-names": "gliomas=glioma"}, devices=devices)
    assert joined.info["classes"] == ["glioma", "No Tumor"]


def test_one_image_of_a_tiny_class_does_not_choose_the_model(tmp_path):
    def tally(recall, lone_image_is_right):
        counts = {(label, guess): n for label in range(9) for guess, n in ((label, recall), (9, 50 - recall))}
        return Tally(Counter(counts | {(9, 9 if lone_image_is_right else 0): 1}))

    lucky, better = tally(40, True), tally(41, False)
    assert lucky.balanced_accuracy > better.balanced_accuracy
    assert [each.capped_balanced_accuracy for each in (lucky, better)] == pytest.approx([145 / 181, 147.6 / 181])

    for number in range(200):
        save_noise(tmp_path / "set" / ("rare" if number < 12 else "xy"[number % 2]) / f"{number}.png", number)
    settings = BRIEF | {"dataset": str(tmp_path / "set"), "num-clients": 2, "partition": "iid", "validation-share": 0.1}
    run = in_process.run(tmp_path / "run", settings | {"num-server-rounds": 5})
    assert run.metrics[-1]["selected_by"] == "capped_balanced_accuracy"
    assert run.best_round == 1 + np.argmax(list(run.curve("validation_capped_balanced_accuracy").values()))
