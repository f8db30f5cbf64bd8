"""The trained model of a run folder."""

from pathlib import Path

import torch
from torch import nn

from fedflower.base.errors import InputError
from fedflower.data.batches import Preprocessor
from fedflower.models.architectures import Architecture
from fedflower.models.linear_head import LinearHead
from fedflower.models.weights import read_state
from fedflower.ridge.novelty import Novelty
from fedflower.runs.novelty_file import read_novelty
from fedflower.runs.reader import Run, load_run
from fedflower.runs.scores import BEST_FILE


def load_model(run: Run | str | Path, file: Path | None = None, best: bool = False) -> nn.Module:
    """The stock architecture in float32 and evaluation mode, with the run's last or best model, or that in `file`."""
    run = run if isinstance(run, Run) else load_run(run)
    if best and not run.config.validation_share:
        raise InputError(f"{run.path} has no best model, since it ran without validation-share. Take the last one.")
    file = file or model_file(run, best)
    if not file.exists():
        raise InputError(f"{file} does not exist: the run is {run.status}. Finish it with `fedflower resume`.")
    with torch.random.fork_rng(devices=[]):
        return _architecture(run).with_state(read_state(file)).float().eval()


def model_file(run: Run, best: bool) -> Path:
    return run.path / (BEST_FILE if best else "model.safetensors")


def novelty_of(run: Run, model: nn.Module, best: bool) -> tuple[Novelty, LinearHead] | None:
    """What marks an unknown photo, and the layers whose input it reads. Not every run has that."""
    if not (novelty := read_novelty(model_file(run, best))):
        return None
    architecture = _architecture(run)
    head = LinearHead.of(model, architecture.heads(model, architecture.trace(model)), architecture.input_size)
    return (novelty, head) if head else None


def _architecture(run: Run) -> Architecture:
    config = run.config.replace(input_size=run.info["input_size"])
    return Architecture.of(config, len(run.info["classes"]), run.info["image_size"])


def preprocessor(run: Run) -> Preprocessor:
    """Its `test` method turns uint8 images of the run's `image_size` into the model's input."""
    normalization = run.info["normalization"]
    return Preprocessor(normalization["mean"], normalization["std"], run.info["input_size"], "none")
