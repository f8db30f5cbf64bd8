"""MLflow with a store in a folder, Weights & Biases offline, and a tracker that fails."""

import pytest

from tests.support.real_flower import SMALL, finished, simulate_all

pytestmark = pytest.mark.slow


def test_each_tracker_gets_every_round_and_a_broken_one_stops_nothing(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    for name, value in {
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false",
        "WANDB_CACHE_DIR": tmp_path / "cache", "WANDB_CONFIG_DIR": tmp_path / "config",
    }.items():  # fmt: skip
        monkeypatch.setenv(name, str(value))
    queue = {name: SMALL | {"tracker": name} for name in ("mlflow", "wandb")}
    queue["longer"] = {"resume": str(tmp_path / "runs" / "mlflow"), "resume-rounds": 6}
    runs = {name: finished(outcome) for name, outcome in simulate_all(tmp_path / "runs", queue, workers=1).items()}

    client = MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("fedflower").experiment_id])
    history = client.get_metric_history(tracked.info.run_id, "test_accuracy")
    assert {each.step: each.value for each in history} == runs["longer"].curve("test_accuracy")
    assert (len(history), tracked.data.params["num-clients"], tracked.info.status) == (6, "4", "FINISHED")
    (journal,) = runs["wandb"].path.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(loss).encode() in journal.read_bytes() for loss in runs["wandb"].curve("test_loss").values())

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    broken = finished(simulate_all(tmp_path / "more", {"broken": queue["mlflow"]}, workers=1)["broken"])
    assert len(broken.metrics) == 4
    assert "Logging to mlflow has failed" in (tmp_path / "more" / "flower.log").read_text()
