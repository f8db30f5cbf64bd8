"""A run says what happened: who trained on nothing, who stood out, and whose fault a failure was."""

import numpy as np
import pytest
from PIL import Image

from fedflower.report.outliers import outliers_of
from fedflower.runs.reader import load_run
from tests.support import in_process
from tests.support.images import write_images
from tests.support.plugins import faulty
from tests.support.real_flower import SMALL, bits, finished, results

SITES = SMALL | {"partition": "natural", "samples-per-client": 0, "num-clients": 2, "fraction-train": 1.0}


def run_one(host, folder, settings):
    outcome = host.run_all(folder, {"run": settings})["run"]
    return finished(outcome), "\n".join(outcome.summary)


def test_a_full_disk_stops_a_simulation_ready_to_resume(flower, tmp_path):
    (marker := tmp_path / "full").touch()
    settings = SMALL | {"num-clients": 6, "strategy": "gossip"}
    settings |= faulty(faults={"2/4": "full-disk", "2/5": "full-disk"}, marker=marker)
    stopped = flower.run_all(tmp_path, {"run": settings})["run"]
    assert "The disk is full" in stopped.error and "fedflower resume" in stopped.error
    run = load_run(stopped.folder)
    assert (run.status, run.info["error"], len(run.metrics)) == ("failed", stopped.error, 1)

    marker.unlink()
    outcomes = flower.run_all(tmp_path, {"resumed": {"resume": str(run.path)}, "unbroken": settings})
    resumed, unbroken = (finished(outcome).path for outcome in outcomes.values())
    assert (bits(resumed), results(resumed)) == (bits(unbroken), results(unbroken))
    assert all(len(line["clients"]) == 6 for line in results(resumed))


def test_a_site_without_images_is_named_and_a_round_without_training_marked(flower, tmp_path):
    data = write_images(tmp_path / "sites", {"north/cat": 0, "south/cat": 6, "south/dog": 6}, 8)
    run, summary = run_one(flower, tmp_path, SITES | {"dataset": data, "clients-per-round": 1, "num-server-rounds": 8})
    untrained = [line["round"] for line in run.metrics if line["clients"] == [0]]
    assert run.info["client_names"] == ["north", "south"]
    assert [line["round"] for line in run.metrics if line["client_names"] == ["north"]] == untrained
    assert [line["round"] for line in run.metrics if line.get("trained") is False] == untrained != []
    assert "1 client trained on nothing: north." in summary
    assert f"Nobody trained in {len(untrained)} round" in summary


def test_a_model_that_only_guesses_the_commonest_class_is_said_to(flower, tmp_path):
    counts = {"train/healthy": 57, "train/ill": 3, "test/healthy": 18, "test/ill": 2}
    settings = SMALL | {"dataset": write_images(tmp_path / "noise", counts, 8), "samples-per-client": 0}
    run, summary = run_one(flower, tmp_path, settings | {"partition": "iid", "fraction-train": 1.0})
    assert run.accuracy()["final"] == run.metrics[-1]["majority_accuracy"] == 0.9
    assert "no better than always guessing the commonest class, which scores 50.0% by balanced accuracy" in summary


def test_a_personalised_model_is_scored_on_its_own_sites_test_images(flower, tmp_path):
    for site, colours in {"east": ("red", "blue"), "west": ("blue", "red")}.items():
        for split, count in {"train": 12, "test": 4}.items():
            for label, colour in zip(("cat", "dog"), colours, strict=True):
                (folder := tmp_path / "sites" / site / split / label).mkdir(parents=True)
                for index in range(count):
                    image = Image.new("RGB", (8, 8), colour)
                    image.putpixel((0, 0), (index, count, len(site + label) + ord(site[0])))
                    image.save(folder / f"{index}.png")
    settings = SITES | {"dataset": str(tmp_path / "sites"), "local-rule": "ditto", "ditto-epochs": 5}
    run, _ = run_one(flower, tmp_path, settings)
    assert (run.accuracy()["final"], run.accuracy("personalised_accuracy")["final"]) == (0.5, 1.0)


@pytest.mark.parametrize(
    ("strategy", "fault", "part"),
    [
        ("fedavg", "wrong-labels", {}),
        pytest.param("gossip", "sign-flip", {}, marks=pytest.mark.slow),
        pytest.param("gossip", "noise", {"compression": "top-k"}, marks=pytest.mark.slow),
        pytest.param("gossip", "noise", {"aggregator": "median"}, marks=pytest.mark.slow),
    ],
)
def test_a_bad_site_is_named_and_no_other(tmp_path, strategy, fault, part):
    settings = {"num-clients": 12, "fraction-train": 1.0, "partition": "iid", "num-server-rounds": 12, "eval-every": 0}
    settings |= {
        "local-epochs": 1,
        "batch-size": 20,
        "report": False,
        "strategy": strategy,
        **part,
        "topology": "ring",
    }
    run, summary = run_one(in_process, tmp_path, settings | {"faulty-clients": "7", "fault": fault})
    assert [outlier.client for outlier in outliers_of(run)] == [7]
    assert "Client 7 stood out" in summary
    assert np.shape(run.metrics[-1]["client_signals"]["received_loss"]) == (12,)
