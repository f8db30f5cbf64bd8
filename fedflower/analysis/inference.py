"""Use a run's model: score it on labelled images, or classify image files."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from fedflower.analysis.new_images import new_rows
from fedflower.analysis.run_data import as_run, model_inputs, scaling_of, scored_dataset
from fedflower.base.errors import InputError
from fedflower.config import Scalar
from fedflower.data.batches import to_tensor
from fedflower.data.decode import read_image
from fedflower.data.files import IMAGE_SUFFIXES, list_folder
from fedflower.models.stored import load_model, novelty_of, preprocessor
from fedflower.runs.reader import Run
from fedflower.runs.tally import Tally
from fedflower.training.device import scoring_device, set_up_gpu
from fedflower.training.scoring import fixed_sample

_FILES_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`labels` and `predicted` have an index into `classes` for each image. `loss` is the mean cross-entropy."""

    dataset: str
    classes: tuple[str, ...]
    labels: np.ndarray
    predicted: np.ndarray
    loss: float
    notes: tuple[str, ...] = ()
    """What was unusual in reading the data, such as rows that were left out."""
    sites: Mapping[str, Tally] = field(default_factory=dict)
    """Of each site that owns some of the images."""
    model: str = "final"
    data_fingerprint: str = ""
    trained_images: int = 0
    """The number that were left out, since the run has trained on them."""

    @property
    def tally(self) -> Tally:
        return Tally.of(self.labels, self.predicted)

    @property
    def balanced_accuracy(self) -> float:
        return self.tally.balanced_accuracy

    @property
    def macro_f1(self) -> float:
        return self.tally.macro_f1

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.labels == self.predicted))

    @property
    def class_images(self) -> dict[str, int]:
        return dict(zip(self.classes, np.bincount(self.labels, minlength=len(self.classes)).tolist(), strict=True))

    @property
    def class_accuracy(self) -> dict[str, float | None]:
        """Each class's accuracy, which is None for a class without images."""
        hits = np.bincount(self.labels[self.labels == self.predicted], minlength=len(self.classes)).tolist()
        counts = self.class_images.items()
        return {name: right / images if images else None for (name, images), right in zip(counts, hits, strict=True)}

    @property
    def confusion(self) -> np.ndarray:
        """Images by true class (rows) and predicted class (columns)."""
        count = len(self.classes)
        return np.bincount(self.labels * count + self.predicted, minlength=count**2).reshape(count, count)


@dataclass(frozen=True)
class Prediction:
    """The likeliest classes of one file, best first; or, with none, why it could not be read."""

    file: Path
    probabilities: dict[str, float]
    error: str | None = None
    unknown: bool | None = None
    """Whether it is like none of the training images. It is None where the run cannot tell."""

    @property
    def label(self) -> str | None:
        return next(iter(self.probabilities), None)


@torch.no_grad()
def evaluate(
    run: Run | str | Path,
    dataset: str | Path | None = None,
    settings: Mapping[str, Scalar] | None = None,
    best: bool = False,
) -> Evaluation:
    """Score the model on the test images that the run itself was scored on, or on another data set.

    That set's classes are matched to the run's by name, and it is scored whole unless it has a test split of its own.
    Images that the run has trained on are left out.
    `settings` are the config keys that say how to read it, such as `label-column`. No file is written.
    """
    run = as_run(run)
    set_up_gpu(run.config)
    device = scoring_device(run.config)
    model = load_model(run, best=best).to(device)
    loaded = scored_dataset(run, dataset, settings)
    split = loaded.test
    assert split is not None
    rows, notes = fixed_sample(np.arange(len(split)), run.config.eval_samples), list[str]()
    if dataset is not None:
        rows, notes = new_rows(run, split, str(dataset), loaded.owner_names)
    predicted, loss = [], 0.0
    for images, labels in model_inputs(run, split, rows, device).in_order():
        logits = _finite(run, model(images))
        predicted.append(logits.argmax(1).cpu().numpy())
        loss += float(functional.cross_entropy(logits, labels, reduction="sum"))
    name, classes = str(dataset or run.config.dataset), tuple(run.info["classes"])
    truth, guesses = np.array(split.labels[rows]), np.concatenate(predicted)
    owners = np.full(len(rows), -1) if loaded.test_owners is None else loaded.test_owners[rows]
    names = loaded.owner_names or [run.client_name(client) for client in range(run.config.num_clients)]
    sites = {
        names[owner]: Tally.of(truth[owners == owner], guesses[owners == owner])
        for owner in np.unique(owners[owners >= 0])
    }
    which = "best" if best else "final"
    left_out = 0 if dataset is None else len(split) - len(rows)
    return Evaluation(
        name,
        classes,
        truth,
        guesses,
        loss / len(rows),
        (*loaded.notes, *notes),
        sites,
        which,
        loaded.fingerprint,
        left_out,
    )


@torch.no_grad()
def predict(
    run: Run | str | Path,
    images: str | Path | Iterable[str | Path],
    top: int = 1,
    skip_unreadable: bool = False,
    pixel_range: str | None = None,
    best: bool = False,
) -> list[Prediction]:
    """Classify image files, and the images anywhere below folders.

    A file that cannot be read raises InputError; with `skip_unreadable`, its prediction holds that `error` instead.
    Images with more than 8 bits are scaled as the run's were, unless `pixel_range` gives `LOW,HIGH` or `full`.
    """
    if top < 1:
        raise InputError(f"--top {top} would show no class. Use at least 1.")
    run = as_run(run)
    files = _image_files([images] if isinstance(images, str | Path) else images)
    set_up_gpu(run.config)
    device, classes = scoring_device(run.config), run.info["classes"]
    model, preprocess = load_model(run, best=best), preprocessor(run)
    novelty, head = novelty_of(run, model, best) or (None, None)
    model.to(device)
    scaling = run.config.replace(pixel_range=pixel_range).pixel_range if pixel_range else scaling_of(run)
    found: dict[Path, Prediction] = {}
    for start in range(0, len(files), _FILES_AT_ONCE):
        pixels = {}
        for file in files[start : start + _FILES_AT_ONCE]:
            try:
                pixels[file] = read_image(file, run.info["image_size"], scaling, run.config.image_fit)
            except InputError as error:
                if not skip_unreadable:
                    raise
                found[file] = Prediction(file, {}, str(error))
        if pixels:
            batch = preprocess.test(to_tensor(np.stack(list(pixels.values())), device))
            features, logits = head.features_and_logits(model, batch) if head else (batch, model(batch))
            marks = novelty.marks(features.cpu().numpy()).tolist() if novelty else [None] * len(pixels)
            shares, indices = (part.tolist() for part in _finite(run, logits).softmax(1).topk(min(top, len(classes))))
            for file, own, places, mark in zip(pixels, shares, indices, marks, strict=True):
                found[file] = Prediction(
                    file, {classes[at]: share for at, share in zip(places, own, strict=True)}, None, mark
                )
    return [found[file] for file in files]


def _image_files(paths: Iterable[str | Path]) -> list[Path]:
    files = []
    for path in (Path(os.path.expanduser(path)) for path in paths):
        if not path.is_dir():
            files.append(path)
        elif inside := list_folder(path).ending_in(IMAGE_SUFFIXES):
            files += [path.joinpath(*parts) for parts in inside]
        else:
            raise InputError(f"{path} holds no images. Give image files, or a folder that has some.")
    return files


def _finite(run: Run, logits: torch.Tensor) -> torch.Tensor:
    if not logits.isfinite().all():
        raise InputError(f"The model of {run.path} gives NaN or infinity. Train again with a lower learning-rate.")
    return logits
