"""`fedflower doctor`."""

import subprocess

import pytest
from typer.testing import CliRunner

from fedflower.cli import app
from fedflower.config import Config
from fedflower.experiment import step_times
from fedflower.launch import checkup
from fedflower.training import private_trainer
from fedflower.training.cohort_optimizer import CohortOptimizer
from tests.support.pretend_gpu import pretend_gpu
from tests.support.real_flower import FEDFLOWER, environment, fedflower, wait_for


def test_a_wrong_cohort_and_an_unusable_gpu_fail_the_check(monkeypatch):
    step = CohortOptimizer.step
    monkeypatch.setattr(CohortOptimizer, "step", lambda self, gradients, rates: step(self, gradients, rates * 2))
    monkeypatch.setattr(checkup, "gpu_names", list)
    monkeypatch.setattr(checkup, "why_no_gpu", lambda: "The driver is too old.")
    monkeypatch.setattr(checkup, "set_up_process", lambda config: None)
    monkeypatch.setattr(step_times, "set_up_process", lambda config: None)
    monkeypatch.setattr(checkup, "_through_flower", lambda config: checkup.Finding("Flower", "left out"))
    done = CliRunner().invoke(app, ["doctor", "--model", "cnn"])
    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert (done.exit_code, len(failed)) == (1, 2)
    assert failed[0] == "FAILED GPU: The driver is too old."
    assert "differs from single clients" in failed[1]


def test_a_gpu_whose_noise_repeats_fails_the_check(monkeypatch):
    config = Config.parse({"batch-size": 8})
    with pretend_gpu() as gpu:
        assert checkup._private_step(config, "meta").passed
        monkeypatch.setattr(private_trainer, "seed_draws", lambda device, rng: gpu.generator.manual_seed(0))
        finding = checkup._private_step(config, "meta")
    assert finding.passed is False
    assert finding.text.endswith("has 0% of its noise")


@pytest.mark.slow
def test_a_sound_machine_passes_and_nothing_is_left_behind(tmp_path):
    done = fedflower("doctor", "--model", "cnn", cwd=tmp_path, env=environment(CUDA_VISIBLE_DEVICES=""))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok     cnn: a cohort of 4 differs" in done.stdout
    assert "ok     Flower: 4 of 4 gossiping cnn clients trained 2,000 images" in done.stdout  # 5 epochs of 100 each
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_timm_model_gets_little_work_on_a_cpu(tmp_path):
    done = fedflower("doctor", "--model", "test_vit", cwd=tmp_path, env=environment(CUDA_VISIBLE_DEVICES=""))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "4 of 4 gossiping test_vit clients trained 64 images" in done.stdout  # one epoch of 16 each


@pytest.mark.slow
def test_a_stopped_check_does_not_offer_to_resume_its_deleted_folder(tmp_path):
    command = [*FEDFLOWER, "doctor", "--model", "cnn"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as doctor:
        wait_for(lambda: list(tmp_path.glob("doctor-*/run/run.json")))
        doctor.terminate()
        assert doctor.communicate(timeout=120)[1].strip() == "Stopped."
    assert not list(tmp_path.iterdir())
