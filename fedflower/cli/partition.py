"""`fedflower partition`: who holds which images."""

import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedflower.base.errors import InputError
from fedflower.cli.options import ConfigArgument, SetOption

if TYPE_CHECKING:
    import numpy as np

    from fedflower.data import Dataset

_MAX_LISTED = 40
_MAX_SKIPPED_LISTED = 10


def partition(
    config: ConfigArgument = None,
    settings: SetOption = None,
    plot: Annotated[Path | None, typer.Option("--plot", metavar="FILE.png", help="Also draw the heat map.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every client's counts as JSON.")] = False,
) -> None:
    """Show how the data is read, and how it is dealt to clients: their sizes, and a heat map of their labels.

    \b
    Example:
      fedflower partition --set dirichlet-alpha=0.5 --plot split.png
    """
    from fedflower.config.files import load_config
    from fedflower.data import describe_split, label_counts, load_dataset, split_clients
    from fedflower.experiment.choices import as_the_model_sees, settle

    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot {plot} must end in .png, .svg or .pdf.")
    resolved = settle(load_config(config, settings))
    dataset = load_dataset(as_the_model_sees(resolved))
    rows = split_clients(resolved, dataset)
    counts = label_counts(dataset, rows)
    clients = dataset.owner_names or [str(client) for client in range(len(rows))]
    test_images = 0 if dataset.test is None else len(dataset.test)
    if plot:
        from fedflower.report.split_drawing import save_label_counts

        save_label_counts(plot.expanduser(), counts, dataset.classes)
    if as_json:
        summary = {
            "partition": resolved.partition,
            "fingerprint": dataset.fingerprint,
            "image_size": dataset.image_size,
            "train_images": len(dataset.train),
            "test_images": test_images,
            "classes": dataset.classes,
            "clients": clients,
            "sizes": counts.sum(axis=1).tolist(),
            "label_counts": counts.tolist(),
            "skipped": dataset.skipped,
            "rows_read": dataset.reading.rows,
            "left_out": dataset.reading.left_out,
            "taken": dataset.reading.taken,
            "pixel_range": dataset.pixel_range,
            "notes": dataset.notes,
        }
        print(json.dumps(summary))
        return
    print(
        f"{resolved.dataset}: {len(dataset.train):,} training and {test_images:,} test images, "
        f"{dataset.image_size}x{dataset.image_size}, {len(dataset.classes):,} classes"
    )
    print("\n".join(_reading(dataset)))
    print(f"{resolved.partition}: {describe_split(rows)}\n")
    print("\n".join(_heat_map(counts, dataset.classes)))
    if dataset.owner_names:
        print("\n".join(_client_sizes(counts, clients)))
    if dataset.skipped:
        print(f"\nLeft out ({len(dataset.skipped):,}; --json lists all):")
        print("\n".join(f"  {line}" for line in dataset.skipped[:_MAX_SKIPPED_LISTED]))
    if plot:
        print(f"\nWrote {plot.expanduser().resolve()}")


def _heat_map(counts: "np.ndarray", classes: Sequence[str]) -> Iterator[str]:
    """A line per class and a column per client, for as many clients as the terminal holds."""
    from rich.cells import cell_len, set_cell_size

    from fedflower.base.text import shorten

    shades = "·░▒▓█" if (sys.stdout.encoding or "").lower().startswith("utf") else " .+*#"
    names = [shorten(name) for name in classes[:_MAX_LISTED]]
    margin = max(map(cell_len, names))
    room = max(10, shutil.get_terminal_size().columns - margin - 2)
    shown, largest = counts[:room], max(1, int(counts[:room].max()))
    repeat = min(4, room // len(shown))
    for name, held in zip(names, shown.T.tolist(), strict=False):
        cells = (shades[-(-4 * count // largest)] * repeat for count in held)
        yield f"{set_cell_size(name, margin)} {''.join(cells)}"
    yield f"\nColumns are clients 0 to {len(shown) - 1}. '{shades[0]}' is no image, '{shades[-1]}' up to {largest:,}."
    if len(shown) < len(counts) or len(names) < len(classes):
        yield f"--plot and --json show all {len(counts):,} clients and {len(classes):,} classes."


def _client_sizes(counts: "np.ndarray", clients: Sequence[str]) -> Iterator[str]:
    from fedflower.base.text import first_few, shorten

    yield "\nClient   Images  Name"
    lines = (f"{client:>6} {counts[client].sum():>8,}  {shorten(name)}" for client, name in enumerate(clients))
    yield first_few(lines, _MAX_LISTED, "\n")


def _reading(dataset: "Dataset") -> Iterator[str]:
    """What was taken for what, and where every row went."""
    from fedflower.base.text import printable

    reading, test_images = dataset.reading, len(dataset.test or ())
    margin = max(map(len, reading.taken))
    for role, what in reading.taken.items():
        yield printable(f"  {role:<{margin}}  {what}")
    yield (
        f"  {reading.rows:,} rows read = {len(dataset.train):,} training + {test_images:,} test "
        f"+ {len(dataset.skipped):,} left out"
    )
    yield from (printable(f"Note: {note}") for note in dataset.notes)
