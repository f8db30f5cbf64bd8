"""An evaluation as JSON values, tables and a picture of its confusion matrix."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fedflower.analysis.inference import Evaluation
from fedflower.analysis.output import label_axis, write_csv, write_png
from fedflower.runs.atomic import write_json

MAX_MATRIX_CLASSES = 2000
_MAX_ANNOTATED = 20


def summary(evaluation: Evaluation) -> dict[str, Any]:
    """The confusion matrix grows with the square of the classes, and is null beyond MAX_MATRIX_CLASSES."""
    names = ("dataset", "accuracy", "loss", "classes", "class_images", "class_accuracy")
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
        write_png(folder / "confusion.png", _confusion_figure(evaluation))


def _confusion_figure(evaluation: Evaluation) -> Figure:
    """Coloured by share of the true class, so that a small class is as visible as a large one."""
    counts = evaluation.confusion
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    figure = Figure(figsize=(7.5, 6.4), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    figure.colorbar(image, ax=axes, label="Share of the true class")
    title = f"Accuracy {evaluation.accuracy:.1%} on {len(evaluation.labels):,} images"
    axes.set(title=title, xlabel="Predicted class", ylabel="True class")
    for axis in (axes.xaxis, axes.yaxis):
        label_axis(axis, evaluation.classes, most=30)
    if len(counts) <= _MAX_ANNOTATED:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size="x-small")
    return figure
