"""An evaluation as JSON values, tables and a picture of its confusion matrix."""

from pathlib import Path
from typing import Any

from fedflower.analysis.inference import Evaluation
from fedflower.report.files import write_csv, write_png
from fedflower.report.heat_maps import confusion_figure
from fedflower.runs.atomic import write_json

MAX_MATRIX_CLASSES = 2000


def summary(evaluation: Evaluation) -> dict[str, Any]:
    """The confusion matrix grows with the square of the classes, and is null beyond MAX_MATRIX_CLASSES."""
    names = ("dataset", "accuracy", "loss", "classes", "class_images", "class_accuracy", "notes")
    confusion = evaluation.confusion.tolist() if len(evaluation.classes) <= MAX_MATRIX_CLASSES else None
    values = {name: getattr(evaluation, name) for name in names}
    return {"images": len(evaluation.labels), **values, "confusion": confusion}


def write_evaluation(folder: Path, evaluation: Evaluation) -> None:
    """Write evaluation.json, classes.csv, confusion.csv and confusion.png, in place of an earlier evaluation's."""
    values, classes = summary(evaluation), evaluation.classes
    write_json(folder / "evaluation.json", values)
    per_class = ([name, values["class_images"][name], values["class_accuracy"][name]] for name in classes)
    write_csv(folder / "classes.csv", ["class", "images", "accuracy"], per_class)
    if values["confusion"]:
        rows = ([name, *counts] for name, counts in zip(classes, values["confusion"], strict=True))
        write_csv(folder / "confusion.csv", ["true class", *classes], rows)
        write_png(folder / "confusion.png", confusion_figure(evaluation.confusion, classes))
