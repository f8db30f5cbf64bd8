"""An evaluation as JSON values, tables and a picture of its confusion matrix."""

from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from fedflower.analysis.inference import Evaluation
from fedflower.base.errors import InputError
from fedflower.report.files import csv_bytes, figure_bytes
from fedflower.report.heat_maps import confusion_figure
from fedflower.runs.atomic import json_bytes
from fedflower.runs.outputs import write_outputs
from fedflower.runs.reader import read_json

MAX_MATRIX_CLASSES = 2000
_BY_SITE = ("images", "accuracy", "balanced_accuracy", "macro_f1")


def summary(evaluation: Evaluation) -> dict[str, Any]:
    """The confusion matrix grows with the square of the classes, and is null beyond MAX_MATRIX_CLASSES."""
    names = (
        "dataset", "data_fingerprint", "model", "accuracy", "balanced_accuracy", "macro_f1", "loss", "classes",
        "class_images", "class_accuracy", "trained_images", "notes",
    )  # fmt: skip
    confusion = evaluation.confusion.tolist() if len(evaluation.classes) <= MAX_MATRIX_CLASSES else None
    values = {name: getattr(evaluation, name) for name in names}
    sites = {site: {name: getattr(tally, name) for name in _BY_SITE} for site, tally in evaluation.sites.items()}
    return {"images": len(evaluation.labels), **values, "sites": sites, "confusion": confusion}


def set_aside(folder: Path, evaluation: Evaluation) -> Path | None:
    """Renames a folder that holds the evaluation of other data or of the other model, and returns its new path."""
    if not (file := folder / "evaluation.json").exists():
        return None
    with suppress(InputError):
        earlier = read_json(file)
        if all(earlier.get(name) == getattr(evaluation, name) for name in ("data_fingerprint", "model")):
            return None
    places = (folder.with_name(f"{folder.name}-{number}") for number in count(1))
    return folder.rename(next(place for place in places if not place.exists()))


def write_evaluation(folder: Path, evaluation: Evaluation) -> None:
    """Write evaluation.json, classes.csv, sites.csv, confusion.csv and confusion.png."""
    values, classes = summary(evaluation), evaluation.classes
    files = {"evaluation.json": json_bytes(values)}
    per_class = ([name, values["class_images"][name], values["class_accuracy"][name]] for name in classes)
    files["classes.csv"] = csv_bytes(["class", "images", "accuracy"], per_class)
    if sites := values["sites"]:
        files["sites.csv"] = csv_bytes(["site", *_BY_SITE], ([site, *each.values()] for site, each in sites.items()))
    if values["confusion"]:
        rows = ([name, *counts] for name, counts in zip(classes, values["confusion"], strict=True))
        files["confusion.csv"] = csv_bytes(["true class", *classes], rows)
        files["confusion.png"] = figure_bytes(confusion_figure(evaluation.confusion, classes))
    write_outputs(folder, files, ("evaluation.json", b'"class_accuracy"'))
