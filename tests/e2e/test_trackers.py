"""MLflow with a store in a folder, Weights & Biases offline, and a tracker that fails."""

import signal
import subprocess

import pytest

from fedflower.base.errors import RunError
from tests.support import in_process
from tests.support.real_flower import FEDFLOWER, SMALL, rounds_recorded, wait_for

pytestmark = pytest.mark.slow

MLFLOW, WANDB = (SMALL | {"tracker": name} for name in ("mlflow", "wandb"))


@pytest.fixture(autouse=True)
def local_stores(tmp_path, monkeypatch):
    for name, value in {
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false",
        "WANDB_CACHE_DIR": tmp_path / "cache", "WANDB_CONFIG_DIR": tmp_path / "config",
    }.items():  # fmt: skip
        monkeypatch.setenv(name, str(value))


def tracked_run():
    from mlflow import MlflowClient

    client = MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("fedflower").experiment_id])
    return tracked, client.get_metric_history(tracked.info.run_id, "test_accuracy")


def failing_after(rounds, folder, error):
    def intercept(message, answer):
        if rounds_recorded(folder) >= rounds:
            raise error
        return answer(message)

    return {"intercept": intercept}


def test_mlflow_gets_every_round_and_the_true_status(tmp_path):
    folder = tmp_path / "run"
    with pytest.raises(RunError):
        in_process.run(folder, MLFLOW, **failing_after(2, folder, ValueError("broken")))
    assert tracked_run()[0].info.status == "FAILED"
    with pytest.raises(KeyboardInterrupt):
        in_process.resume(folder, **failing_after(3, folder, KeyboardInterrupt()))
    assert tracked_run()[0].info.status == "KILLED"

    run = in_process.resume(folder, 6)
    tracked, history = tracked_run()
    assert {each.step: each.value for each in history} == run.curve("test_accuracy")
    assert (len(history), tracked.data.params["num-clients"], tracked.info.status) == (6, "4", "FINISHED")


def test_a_finished_run_that_is_extended_and_stopped_is_finished_no_more(tmp_path):
    in_process.run(folder := tmp_path / "run", MLFLOW)
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen([*FEDFLOWER, "resume", folder, "--rounds", "100000"], preexec_fn=restore) as command:
        try:
            wait_for(lambda: command.poll() or len(tracked_run()[1]) > 4)
            assert tracked_run()[0].info.status == "RUNNING"  # as a SIGKILL would leave it
        finally:
            command.send_signal(signal.SIGINT)
    assert tracked_run()[0].info.status == "KILLED"


def test_wandb_gets_every_round_and_the_true_exit_code(tmp_path):
    import wandb

    run = in_process.run(tmp_path / "good", WANDB)
    with pytest.raises(RunError):
        in_process.run(tmp_path / "bad", WANDB, **failing_after(2, tmp_path / "bad", ValueError("broken")))
    wandb.teardown()
    good, bad = (next((tmp_path / name).glob("wandb/offline-run-*/*.wandb")).read_bytes() for name in ("good", "bad"))
    assert all(repr(loss).encode() in good for loss in run.curve("test_loss").values())
    assert (exit_codes(good), exit_codes(bad)) == ([0], [1])


def exit_codes(journal):
    """After a header of 7 bytes, a journal's records each have one of 7, with their length. Ours fit in one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    records, start = [], 7
    while start < len(journal):
        end = start + 7 + int.from_bytes(journal[start + 4 : start + 6], "little")
        records.append(Record.FromString(journal[start + 7 : end]))
        start = end
    return [record.exit.exit_code for record in records if record.HasField("exit")]


def test_a_broken_tracker_stops_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    assert len(in_process.run(tmp_path / "run", MLFLOW).metrics) == 4
    assert "Logging to mlflow has failed" in "".join(capsys.readouterr())
