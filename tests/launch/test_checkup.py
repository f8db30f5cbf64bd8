"""`fedflower doctor`."""

import pytest
from typer.testing import CliRunner

from fedflower.cli import app
from fedflower.launch import checkup
from fedflower.training.cohort_optimizer import CohortOptimizer
from tests.support.real_flower import environment, fedflower


def test_a_wrong_cohort_and_an_unusable_gpu_fail_the_check(monkeypatch):
    step = CohortOptimizer.step
    monkeypatch.setattr(CohortOptimizer, "step", lambda self, gradients, rates: step(self, gradients, rates * 2))
    monkeypatch.setattr(checkup, "gpu_names", list)
    monkeypatch.setattr(checkup, "why_no_gpu", lambda: "The driver is too old.")
    monkeypatch.setattr(checkup, "set_up_process", lambda config: None)
    monkeypatch.setattr(checkup, "_through_flower", lambda config: checkup.Finding("Flower", "left out"))
    done = CliRunner().invoke(app, ["doctor", "--model", "cnn"])
    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert (done.exit_code, len(failed)) == (1, 2)
    assert failed[0] == "FAILED GPU: The driver is too old."
    assert "differs from single clients" in failed[1]


@pytest.mark.slow
def test_a_sound_machine_passes_and_nothing_is_left_behind(tmp_path):
    done = fedflower("doctor", "--model", "cnn", cwd=tmp_path, env=environment(CUDA_VISIBLE_DEVICES=""))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok     cnn: a cohort of 4 differs" in done.stdout
    assert "ok     Flower: 4 of 4 gossiping cnn clients trained 2,000 images" in done.stdout  # 5 epochs of 100 each
    assert not list(tmp_path.iterdir())
