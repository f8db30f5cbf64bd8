"""`fedflower evaluate`, `predict` and `export`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedflower.base.errors import InputError
from fedflower.base.text import counted, printable
from fedflower.cli.options import BestOption, DatasetOption, JsonOption, ReadingOption, RunArgument

if TYPE_CHECKING:
    from fedflower.analysis.inference import Evaluation
    from fedflower.runs.reader import Run

_LISTED_CLASSES = 40
_NO_MARK = (
    "This run cannot tell a photo of some other kind, and gives it one of its classes too. A run without privacy can, "
    "under strategy = ridge, or with validation-share on the server's own images."
)


def evaluate(
    folder: RunArgument,
    dataset: DatasetOption = None,
    settings: ReadingOption = None,
    as_json: JsonOption = False,
    best: BestOption = False,
) -> None:
    """Score a run's model, overall, by class and by site.

    The tables and the confusion matrix go to DIR/evaluation/, and an earlier evaluation of other data moves to
    DIR/evaluation-1/ and so on. The classes of --dataset are matched to the run's by name, and it is scored whole
    unless it has a test split of its own. Images that the run has trained on are left out.

    \b
    Example:
      fedflower evaluate runs/first --dataset ~/new-photos
    """
    from fedflower.config.files import parse_settings

    run = _open_run(folder)

    from fedflower.analysis import evaluation_files, inference

    evaluation = inference.evaluate(run, dataset, parse_settings(settings), best)
    for note in evaluation.notes:
        print(printable(f"Note: {note}"), file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(evaluation_files.summary(evaluation)))
    else:
        _print_evaluation(evaluation)
    if moved := evaluation_files.set_aside(run.path / "evaluation", evaluation):
        print(f"The earlier evaluation is now in {moved}", file=sys.stderr if as_json else sys.stdout)
    evaluation_files.write_evaluation(run.path / "evaluation", evaluation)
    if not as_json:
        print(f"Tables and figure: {run.path / 'evaluation'}")


def predict(
    folder: RunArgument,
    images: Annotated[
        list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or folders of them.", readable=False)
    ],
    top: Annotated[int, typer.Option(metavar="K", help="Show the K likeliest classes.")] = 1,
    as_json: JsonOption = False,
    pixel_range: Annotated[
        str | None,
        typer.Option(metavar="LOW,HIGH", help="Black and white of 16-bit and float images, in place of the run's."),
    ] = None,
    best: BestOption = False,
) -> None:
    """Classify images with a run's model.

    A photo that is like none of the training images is marked, where the run can tell.
    An unreadable image is named, the others are still classified, and the exit status is 2.

    \b
    Example:
      fedflower predict runs/first photo.jpg more-photos/ --top 3
    """
    run = _open_run(folder)

    from fedflower.analysis import inference

    predictions = inference.predict(run, images, top, skip_unreadable=True, pixel_range=pixel_range, best=best)
    if as_json:
        fields = ("label", "probabilities", "unknown", "error")
        lines = [{"file": str(one.file), **{name: getattr(one, name) for name in fields}} for one in predictions]
        print(json.dumps(lines, indent=2))
    for prediction in predictions:
        if prediction.error:
            print(printable(f"Error: {prediction.error}"), file=sys.stderr)
        elif not as_json:
            likeliest = ", ".join(f"{name} ({share:.1%})" for name, share in prediction.probabilities.items())
            mark = "none of these, though nearest to " * bool(prediction.unknown)
            print(printable(f"{prediction.file}: {mark}{likeliest}"))
    if not as_json and any(one.unknown is None and not one.error for one in predictions):
        print(f"Note: {_NO_MARK}", file=sys.stderr)
    if any(prediction.error for prediction in predictions):
        raise typer.Exit(2)


def export(
    folder: RunArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.", show_default=False)],
    kind: Annotated[str, typer.Option("--format", metavar="onnx", help="The file's format.")] = "onnx",
    best: BestOption = False,
) -> None:
    """Write a run's model for use without fedflower or PyTorch.

    It takes N x 3 x H x W floats in 0..1, fits and normalizes them itself, and returns logits and probabilities.

    \b
    Example:
      fedflower export runs/first --out model.onnx
    """
    if kind.lower() != "onnx":
        raise InputError(f"--format {kind} is unknown. The only format is onnx.")
    run = _open_run(folder)

    from fedflower.analysis.onnx_export import export_onnx

    export_onnx(run, out, best)
    print(f"Wrote {out}. It takes N x 3 x H x W RGB floats in 0..1 of any size, and its metadata lists the classes.")


def _open_run(folder: Path) -> "Run":
    """A wrong folder is refused before torch takes its seconds to load."""
    from fedflower.base import machine
    from fedflower.runs.reader import load_run

    run = load_run(folder)

    from fedflower.training.device import set_up_process

    set_up_process(run.config, machine.cores())
    return run


def _print_evaluation(evaluation: "Evaluation") -> None:
    from rich import box
    from rich.console import Console
    from rich.measure import Measurement
    from rich.table import Column, Table

    from fedflower.base.text import shorten

    classes, images, accuracy = evaluation.classes, evaluation.class_images, evaluation.class_accuracy
    is_long = len(classes) > _LISTED_CLASSES
    worst_first = sorted((name for name in classes if images[name]), key=lambda name: accuracy[name] or 0)
    per_class = [
        [shorten(name), f"{images[name]:,}", "-" if accuracy[name] is None else f"{accuracy[name]:.1%}"]
        for name in (worst_first[:_LISTED_CLASSES] if is_long else classes)
    ]

    def table_of(headers: list[str], rows: list[list[str]]) -> Table:
        columns = (Column(header, justify="right") for header in headers[1:])
        table = Table(headers[0], *columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for row in rows:
            table.add_row(*row)
        return table

    console = Console(markup=False, highlight=False, emoji=False)
    scored = f"{counted(len(evaluation.labels), 'image')} of {printable(evaluation.dataset)}"
    console.print(f"Accuracy {evaluation.accuracy:.2%} and loss {evaluation.loss:.4f}, on {scored}.", soft_wrap=True)
    tally = evaluation.tally
    console.print(f"Balanced accuracy {tally.balanced_accuracy:.2%} and macro F1 {tally.macro_f1:.2%}.")
    if tally.is_imbalanced:
        console.print(
            f"The classes are imbalanced: guessing the commonest has {tally.majority('accuracy'):.2%} accuracy."
        )
    if evaluation.sites:
        sites = sorted(evaluation.sites.items(), key=lambda pair: pair[1].balanced_accuracy)[:_LISTED_CLASSES]
        per_site = [[shorten(s), f"{t.images:,}", f"{t.accuracy:.1%}", f"{t.balanced_accuracy:.1%}"] for s, t in sites]
        console.print(table_of(["Site, worst first", "Images", "Accuracy", "Balanced"], per_site))
    console.print(table_of(["Weakest classes" if is_long else "Class", "Images", "Accuracy"], per_class))
    if not is_long:
        names = [shorten(name) for name in classes]
        counts = [[str(count) if count else "." for count in row] for row in evaluation.confusion]
        # Where the names are too wide for the columns, numbers stand for them.
        numbers = [f"#{number}" for number in range(1, len(names) + 1)]
        for columns, rows in ((names, names), (numbers, list(map(" ".join, zip(numbers, names, strict=True))))):
            matrix = table_of(["True \\ predicted", *columns], [[a, *b] for a, b in zip(rows, counts, strict=True)])
            if Measurement.get(console, console.options.update_width(10_000), matrix).maximum <= console.width:
                console.print(matrix)
                break
