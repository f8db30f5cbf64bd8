"""Store tiny runs as a release writes them, and what that release reaches when it resumes them.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python scripts/write_fixtures.py COMMIT [CASE...]

tests/e2e/test_stored_runs.py resumes whatever is stored here.
"""

import json
import runpy
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedflower.runs.checkpoint import Checkpoint

TESTS = Path(__file__).resolve().parents[1] / "tests"
FIXTURES = TESTS / "fixtures"
sys.path.append(str(FIXTURES / "code"))
# By their paths, since the release has a package `tests` of its own.
IN_PROCESS, RELEASES = (runpy.run_path(str(TESTS / "support" / name)) for name in ("in_process.py", "releases.py"))

LINKS = """client,upload-mbps,download-mbps,latency-ms,images-per-second
server,10,10,0,
default,1,5,20,200
1,0.2,1,60,40
"""
BASE = {
    "model": "stored_models:normed", "num-clients": 3, "fraction-train": 1.0, "samples-per-client": 20,
    "dirichlet-alpha": 1.0, "local-epochs": 1, "batch-size": 10, "num-server-rounds": 3, "eval-every": 1,
    "personalised-samples": 20, "precision": "float64", "device": "cpu", "report": False,
}  # fmt: skip
MISSES = {"dropout-rate": 0.35, "quorum": 0.0}
RING = {"strategy": "gossip", "topology": "ring", "num-clients": 4}
PRIVATE = {"model": "stored_models:plain", "precision": "float32", "dp-epsilon": 4.0}
PHOTOS = {"image-size": 8, "validation-share": 0.2}
CASES: dict[str, dict[str, Any]] = {
    "best-model": {"validation-share": 0.3, "select-by": "loss", "learning-rate": 3.0, "patience": 3, "links": ""},
    "missed-rounds": {**RING, **MISSES, "links": "", "precision": "float32"},
    "alone": {"strategy": "alone", "momentum": 0.5, "keep-optimizer": True},
    "pooled": {"strategy": "pooled", "optimizer": "adamw", "learning-rate": 0.01, "keep-optimizer": True},
    "server-adam": {"server-optimizer": "adam", "compression": "int8", "fraction-train": 0.67, "local-rule": "fedbn"},
    "clipped": {"aggregator": "clipped", "local-rule": "fedala", "fedala-max-epochs": 2, **MISSES},
    "pfedla": {"strategy": "pfedla", "num-clients": 2, "precision": "float32"},
    "cyclic": {"strategy": "cyclic", "local-rule": "ditto"},
    "push-sum": {**RING, **MISSES, "strategy": "push-sum", "topology": "star"},
    "gradient-tracking": {**RING, **MISSES, "strategy": "gradient-tracking"},
    "compressed-gossip": {**RING, **MISSES, "compression": "top-k", "top-k-share": 0.3},
    "outer-momentum": {"strategy": "stored_momentum:OuterMomentum", "strategy-options": "0.4"},
    "interrupted": {"local-rule": "moon", "num-server-rounds": 6, "checkpoint-every": 2, "validation-share": 0.3},
    "devices": {"strategy": "scaffold", "num-clients": 2},
    "photos": {**PHOTOS, "samples-per-client": 15},
    "photos-devices": {**PHOTOS, "dataset": "devices", "num-clients": 2, "strategy": "scaffold"},
    "head-only": {"train-only": "head", "strategy": "scaffold", "fraction-train": 0.67},
    "private-image": {**PRIVATE, "dp-level": "image", "fraction-train": 0.67},
    "private-client": {**PRIVATE, "dp-level": "client", "fraction-train": 0.67, "server-optimizer": "momentum"},
    "private-devices": {**PRIVATE, "dp-level": "image", "num-clients": 2, "batch-size": 500},
}  # fmt: skip


def write_run(folder: Path, settings: dict[str, Any]) -> None:
    def interrupt_round_4(message: Any, answer: Any) -> Any:
        if message.content["config"].get("server-round") == 4:
            raise KeyboardInterrupt
        return answer(message)

    with TemporaryDirectory() as scratch:
        run, links = Path(scratch).resolve() / folder.name, Path(scratch).resolve() / "links.csv"
        links.write_text(LINKS)
        devices = RELEASES["devices_of"](run)
        if folder.name == "photos":
            settings = settings | {"dataset": RELEASES["write_photos"](run.with_name("images"))}
        with suppress(KeyboardInterrupt):
            settings = BASE | settings | ({"links": str(links)} if "links" in settings else {})
            IN_PROCESS["run"](run, settings, devices=devices, intercept=interrupt_round_4)
        _move_paths(run, str(run.parent), "/srv/runs")
        links.unlink()
        shutil.rmtree(run.with_name("images"), ignore_errors=True)
        for written in run.parent.iterdir():
            shutil.rmtree(folder.parent / written.name, ignore_errors=True)
            shutil.copytree(written, folder.parent / written.name, ignore=shutil.ignore_patterns("*.lock"))


def write_resumed(stored: Path) -> None:
    target = RELEASES["resumed_folder"](stored)
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    with TemporaryDirectory() as scratch:
        folder, settings, devices = RELEASES["ready_to_resume"](stored, Path(scratch))
        run = IN_PROCESS["resume"](folder, settings=settings, devices=devices)
        (target / "facts.json").write_text(json.dumps(RELEASES["facts_of"](run, stored)) + "\n")
        for file in folder.glob("*.safetensors") if run.config.dp_level == "none" else ():
            shutil.copy(file, target)


def _move_paths(run: Path, old: str, new: str) -> None:
    for file in (run / "config.toml", run / "run.json"):
        file.write_text(file.read_text().replace(old, new))
    Checkpoint.model_validate_json(Checkpoint.read(run).model_dump_json().replace(old, new)).commit(run)


if __name__ == "__main__":
    for name in sys.argv[2:] or CASES:
        write_run(FIXTURES / f"runs-{sys.argv[1]}" / name, CASES[name])
        write_resumed(FIXTURES / f"runs-{sys.argv[1]}" / name)
