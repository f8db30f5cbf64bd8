"""Figures of the set-up, and the pictures that other commands left in the folders."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from fedflower.base.errors import InputError
from fedflower.config import keys_where
from fedflower.report.drawing import INK, MOST_PANELS, MUTED, Chart, new_axes, png, set_title
from fedflower.report.graph_drawing import draw_topology
from fedflower.report.groups import Group, bucket
from fedflower.report.split_drawing import draw_label_counts
from fedflower.runs.reader import Run, read_json

_MOST_PANELS = 9
_SPLIT_KEYS = ("dataset", "num-clients", *keys_where(lambda key: key.owner == "split"))


def split_chart(groups: Sequence[Group]) -> Chart | None:
    with_labels = [group for group in groups if (group.runs[0].path / "labels.json").is_file()]
    splits = bucket(with_labels, lambda group: tuple(map(group.settings.get, _SPLIT_KEYS)))
    panels = []
    for group, *_ in splits[:_MOST_PANELS]:
        run = group.runs[0]
        title = group.describe_only(_SPLIT_KEYS)
        axes = new_axes(f"{title}, seed {run.config.seed}" if title else f"Seed {run.config.seed}")
        draw_label_counts(axes, _label_counts(run), run.info["classes"])
        axes.xaxis.label.set_fontsize(9.5)
        colour_bar = axes.figure.axes[-1]
        colour_bar.tick_params(labelsize=9, labelcolor=MUTED)
        colour_bar.yaxis.label.set(size=9.5, color=INK)
        panels.append(axes)
    caption = "A column is a client and a row a class; darker is more images." + _omitted(len(splits))
    return Chart.of("The split", caption, panels) if panels else None


def graph_chart(groups: Sequence[Group]) -> Chart | None:
    topologies = [(group, group.topology) for group in groups if group.topology]
    graphs = bucket(
        topologies, lambda pair: (pair[1].name, pair[1].num_clients, pair[1].degree, pair[0].config.topology_data)
    )
    panels = []
    for (_, topology), *_ in graphs[:_MOST_PANELS]:
        axes = new_axes(height=3.4)
        draw_topology(axes, topology)
        set_title(axes, axes.get_title())
        panels.append(axes)
    caption = "Linked clients exchange models; a large graph is drawn as a matrix." + _omitted(len(graphs))
    return Chart.of("The graph", caption, panels) if panels else None


def cka_charts(runs: Sequence[Run]) -> list[Chart]:
    caption = "Similarity of representations by CKA: 1 is the same up to rotation and scale, 0 is unrelated."
    found = ((run, files) for run in runs if (files := sorted(run.path.glob("cka/[!.]*.png"))))
    return [
        Chart(f"CKA, {run.path.name}" if len(runs) > 1 else "CKA", caption, [_open(file) for file in files])
        for run, files in islice(found, MOST_PANELS)
    ]


def stability_charts(folders: Sequence[Path]) -> list[Chart]:
    caption = "Twin runs differ in one training image; the less they drift apart, the more stable the method."
    files = [folder / "stability.png" for folder in folders]
    return [Chart("Twin runs", caption, [_open(file)]) for file in files if file.is_file()]


def _omitted(total: int) -> str:
    return f" The first {_MOST_PANELS} of {total}." if total > _MOST_PANELS else ""


def _label_counts(run: Run) -> np.ndarray:
    file = run.path / "labels.json"
    content = read_json(file)
    try:
        return np.array(content["counts"], dtype=int).reshape(run.config.num_clients, len(run.info["classes"]))
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{file} is damaged: it does not hold a count for each client and class.") from None


def _open(file: Path) -> bytes:
    try:
        with Image.open(file) as image:
            return png(image.convert("RGBA"))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error}. Make it again, or delete it.") from None
