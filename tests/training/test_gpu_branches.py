"""What runs only on a GPU, on a pretend one: it gives the CPU's numbers, no step waits, and little crosses the bus."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from fedflower.base.errors import RunError
from fedflower.config import Config
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.preparation import Experiment
from fedflower.experiment.worker import Task, Worker
from fedflower.rules import RULES, LocalRule
from fedflower.training.device import training_device
from tests.support import in_process
from tests.support.pretend_gpu import WrongDeviceError, pretend_gpu

BASE = {"precision": "float64", "batch-size": 4, "local-steps": 2, "learning-rate": 0.02, "num-clients": 2}
BATCHNORM = {"model": f"{__name__}:with_batchnorm"}
VIT = {"model": "tests.support.models:tiny_vit", "input-size": 32}
# Every image is in every batch and the noise is faint, so that two runs can be compared.
PRIVATE = {"dp-level": "image", "batch-size": 64, "augment": "none"}
COHORT = {"cohort-size": 2}
NEEDS = {"fedbn": BATCHNORM, "fedala": {"fedala-max-epochs": 2}, "ditto": {"ditto-epochs": 1}}
CASES = {
    **{rule: {"local-rule": rule, **NEEDS.get(rule, {})} for rule in RULES},
    "adamw": {"optimizer": "adamw", "keep-optimizer": True, "loss": "balanced", "augment": "resized-crop"},
    "cohort": COHORT | {"local-rule": "fedprox", "momentum": 0.9, "keep-optimizer": True, "augment": "crop-flip"},
    "cohort of ViTs": COHORT | VIT | {"local-rule": "sam", "optimizer": "adamw", "loss": "balanced"},
    "lora": {"train-only": "lora"},
    "frozen features": {"train-only": "head", "augment": "none"},
    "private": PRIVATE | {"local-rule": "fedprox"},
    "private lora": PRIVATE | VIT | {"train-only": "lora"},
    "private features": PRIVATE | {"train-only": "head"},
}
RESNETS = {"alone": {}, "cohort": COHORT, "private": PRIVATE}
RUN = {"num-clients": 4, "samples-per-client": 12, "num-server-rounds": 2, "eval-samples": 20, "report": False}


def with_batchnorm(num_classes):
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten(), torch.nn.Linear(144, num_classes)
    return torch.nn.Sequential(*layers)


def worker_for(settings):
    inputs = Inputs.load(Config.parse(BASE | settings))
    experiment = Experiment.prepare(inputs, inputs.classes, training_device(inputs.config).type)
    return Worker(inputs.config, experiment.network, inputs.dataset, (0.5,) * 3, (0.5,) * 3), experiment.first_model


def turns(worker, model, states=({}, {}), images=6, noise=1e-13):
    tasks = [Task(at, 1, np.arange(images + at), model, state, None, noise) for at, state in enumerate(states)]
    return [(each.model["weights"].copy(), each.state) for each in worker.train_cohort(tasks)]


def waits_of_longer_turns(gpu, worker, model, states):
    """The waits that twice the images and twice the steps add."""
    gpu.forget()
    turns(worker, model, states)
    before, worker.config = gpu.waits, worker.config.replace(local_steps=4)
    gpu.forget()
    turns(worker, model, states, images=12)
    return gpu.waits - before


@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gives_the_cpus_numbers_and_no_step_waits_for_it(name):
    def returning_clients():
        worker, model = worker_for(CASES[name])
        states = [state for _, state in turns(worker, model, images=12)]
        return worker, model, states, turns(worker, model, states)

    expected = returning_clients()[-1]
    with pretend_gpu() as gpu:
        worker, model, states, found = returning_clients()
        assert worker.network.flat.is_meta
        assert not waits_of_longer_turns(gpu, worker, model, states)
    assert np.abs(found[0][0] - model["weights"]).max() > 1e-4
    torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)
    # Each model and state crosses once each way. The rest is images, or their features.
    once = sum(weights.nbytes + sum(each.nbytes for each in state.values()) for weights, state in found)
    assert gpu.bytes_down <= once + 1000
    assert gpu.bytes_up <= once + 50_000


@pytest.mark.parametrize("name", RESNETS)
def test_a_gpu_runs_the_fast_path(name):
    settings, results = {"model": "resnet18-gn", "input-size": 32, "local-steps": 1, **RESNETS[name]}, []
    for place in (nullcontext(), pretend_gpu()):
        with place:
            worker, model = worker_for(settings)
            results.append(turns(worker, model, [{}] * worker.cohort_size, images=2))
    assert worker.network.fast and worker.network.flat.is_meta
    torch.testing.assert_close(*results, atol=1e-9, rtol=0)


class OnTheHost(LocalRule):
    def loss(self, images, labels):
        return self.trainer.cross_entropy(self.network(images) + torch.zeros(10), labels)


class Reading(LocalRule):
    def loss(self, images, labels):
        return (loss := super().loss(images, labels)) / loss.item()


class Uploading(LocalRule):
    def loss(self, images, labels):
        return super().loss(images, labels) * torch.tensor([2.0], device=images.device).sum()


class Masking(LocalRule):
    def loss(self, images, labels):
        return super().loss(images, labels) + labels[labels > 0].sum()


def test_planted_mistakes_are_caught_though_a_cpu_forgives_them():
    turns(*worker_for({"local-rule": f"{__name__}:OnTheHost"}))
    with pretend_gpu() as gpu:
        with pytest.raises(WrongDeviceError, match=r"aten\.add"):
            turns(*worker_for({"local-rule": f"{__name__}:OnTheHost"}))
        for rule in ("Reading", "Uploading", "Masking"):
            added = waits_of_longer_turns(gpu, *worker_for({"local-rule": f"{__name__}:{rule}"}), [{}])
            assert added == {f"{rule}.loss": 2}


class Seeding(LocalRule):
    private = True

    def gradients(self, images, labels):
        type(self).gpu.generator.manual_seed(0)
        return super().gradients(images, labels)


def test_noise_is_drawn_on_the_gpu_with_its_spread_and_no_seed_repeats_it():
    plain_step = {"local-steps": 1, "learning-rate": 1.0, "weight-decay": 0.0, "clip-norm": 0.0, "dp-clip": 0.05}
    with pretend_gpu() as Seeding.gpu:
        gpu, (worker, model) = Seeding.gpu, worker_for(PRIVATE | plain_step | {"local-rule": f"{__name__}:Seeding"})
        faint, starts, noises = turns(worker, model, [{}])[0][0], [], []
        for _ in range(2):
            gpu.forget()
            noises.append(turns(worker, model, [{}], noise=3.0)[0][0] - faint)
            starts.append(gpu.generator.starts[-1])
    assert gpu.bytes_up < 1.1 * faint.nbytes
    assert all(first != second for first, second in zip(*starts, strict=True))  # both the seed and the offset
    chance = 6 / np.sqrt(len(faint))
    assert noises[0].std() == pytest.approx(3.0 * 0.05 / 6, chance)
    assert abs(np.corrcoef(*noises)[0, 1]) < chance


@pytest.mark.parametrize(("settings", "passes"), [({}, [64, 6]), (PRIVATE | {"batch-size": 70}, [64, 6])])
def test_a_gpu_takes_64_large_images_at_once(settings, passes, monkeypatch):
    with pretend_gpu() as gpu:
        worker, model = worker_for(settings | {"input-size": 224, "local-steps": 1, "precision": "float32"})
        seen, finish = [], worker._preprocess._finish
        monkeypatch.setattr(worker._preprocess, "_finish", lambda lines: seen.append(len(lines)) or finish(lines))
        gpu.forget()
        if settings:
            turns(worker, model, [{}], images=70)
        else:
            worker.loss_of(0, np.arange(70), model)
            assert gpu.waits["classify"] == 2  # the losses and the classes, after the last batch
    assert seen == passes


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "gossip", "topology": "ring", "eval-clients": True},
        {"strategy": "scaffold", "local-rule": "fedbabu", "fedbabu-epochs": 1, "personalised-samples": 8},
        {"strategy": "ridge", "num-server-rounds": 1, "train-only": "head"},
    ],
    ids=lambda settings: settings["strategy"],
)
def test_a_whole_run_on_a_gpu_equals_the_cpus(settings, tmp_path, capsys):
    expected = in_process.run(tmp_path / "cpu", BASE | RUN | settings, workers=1)
    with pretend_gpu() as gpu:
        found = in_process.run(tmp_path / "gpu", BASE | RUN | settings, workers=1, gpus=1)
    assert "The workers share 1 GPU" in capsys.readouterr().out
    assert gpu.waits["classify"]
    weights = [load_file(run.path / "model.safetensors") for run in (found, expected)]
    torch.testing.assert_close(*weights, atol=1e-9, rtol=0)
    assert found.metrics[-1]["test_loss"] == pytest.approx(expected.metrics[-1]["test_loss"], abs=1e-9)


class Failing(LocalRule):
    def prepare(self):
        if self.trainer.client == 1:
            raise RuntimeError(self.options)


@pytest.mark.parametrize(
    "error",
    [
        "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        "GET was unable to find an engine to execute this computation",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_a_fault_of_the_gpus_libraries_stops_the_run_and_is_no_dropout(error, tmp_path):
    with pytest.raises(RunError, match=error[:30]):
        in_process.run(tmp_path / "run", BASE | RUN | {"local-rule": f"{__name__}:Failing", "rule-options": error})
