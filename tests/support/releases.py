"""The runs that releases have stored in tests/fixtures, and how a release and today's code resume them."""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from fedflower.runs.reader import load_run

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
STORED_RUNS = sorted(file.parent for file in FIXTURES.rglob("run.json"))
ROUNDS = 6
# No noise reaches these, so they repeat in a private run too.
_SURE = ("round", "epsilon")
_MEASURED = (
    *("clients", "failed_clients", "client_names", "images_trained", "train_loss", "test_loss", "test_accuracy"),
    *("personalised_accuracy", "consensus_distance", "validation_loss", "best_round", "selected_by"),
    *("bytes_per_client", "bytes_busiest_client", "bytes_server", "bytes_total", "bytes_uploaded", "transfers"),
    *("simulated_seconds", "simulated_seconds_direct", "simulated_parts", "slowest_client"),
)


def resumed_folder(stored):
    """What the run's release reached when it resumed it."""
    return FIXTURES / "resumed" / stored.relative_to(FIXTURES)


def write_photos(folder):
    """A table that later releases read, split and fit otherwise: oblong photos, copies, patients and near misses."""
    labels, rows = ["No Tumor", "no_tumor", "glioma", "gliomas;x"], ["file,label,patient_id"]
    folder.mkdir(exist_ok=True)
    for number in range(80):
        pixels = (np.arange(8 * 12 * 3).reshape(8, 12, 3) ** 2 * (number // 2 + 1) // 7) % 251
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        rows.append(f"{number}.png,{labels[number // 2 % 4]},{number // 8}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return str(folder)


def devices_of(folder):
    """The node configs of a run on devices, whose states lie beside its folder."""
    if not folder.name.endswith("devices"):
        return None
    own = {"dataset": "digits", "dp-epsilon": 20.0} if folder.name.startswith("private") else {}
    own |= {"dataset": write_photos(folder.with_name("images"))} if folder.name.startswith("photos") else {}
    return [{"device-name": name, "state-dir": f"{folder}-state/{name}", **own} for name in ("north", "south")]


def ready_to_resume(stored, scratch):
    """A copy of the run, the settings that extend it, and its devices."""
    folder = shutil.copytree(stored, scratch / stored.name)
    if devices := devices_of(folder):
        shutil.copytree(f"{stored}-state", f"{folder}-state")
    settings = {"resume": str(folder), "resume-rounds": ROUNDS}
    if stored.name == "photos":
        settings["dataset"] = write_photos(scratch / "images")
    if (config := load_run(stored).config).dp_level != "none":
        settings["dp-epsilon"] = 2 * config.dp_epsilon
    if config.model.startswith("tests.support.plugins"):
        settings["accept-changed-code"] = True
    return folder, settings, devices


def facts_of(run, stored):
    """All of a resumed run that must be as its release has it, apart from the weights."""
    is_private = run.config.dp_level != "none"
    names = _SURE if is_private else _SURE + _MEASURED
    lines = run.metrics[len(load_run(stored).metrics) - 1 :]
    facts = {"rounds": [{name: line[name] for name in names if name in line} for line in lines]}
    if is_private:
        spent = ("epsilon", "delta", "clip", "noise_multiplier", "sampling_rate", "steps")
        facts["privacy"] = {name: run.info["privacy"][name] for name in spent}
        books = sorted(Path(f"{run.path}-state").glob("*/privacy-spent.json"))
        facts["books"] = [json.loads(file.read_bytes()) for file in (run.path / "privacy.json", *books)]
    elif (scores := run.path / "scores.json").exists():
        facts["scores"] = json.loads(scores.read_bytes())
    return facts | {"ended_early": run.info.get("ended_early", {}).get("round")}
