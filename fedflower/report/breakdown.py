"""The scores that one accuracy can hide: by class, and by site."""

import statistics
from collections.abc import Sequence

import numpy as np

from fedflower.report.drawing import Chart, new_axes
from fedflower.report.groups import Group
from fedflower.report.heat_maps import draw_confusion
from fedflower.report.results import which_model
from fedflower.report.spread import Spread
from fedflower.report.table import Cell, Column, Table, count, percent
from fedflower.runs.tally import Tally

_MOST_SETTINGS = 8
_MOST_MATRICES, _MOST_MATRIX_CLASSES = 4, 200


def balance_table(groups: Sequence[Group]) -> Table:
    names = {
        "test_accuracy": "Test accuracy, %",
        "balanced_accuracy": "Test balanced accuracy, %",
        "macro_f1": "Test macro F1, %",
    }
    scored = [group for group in groups if group.completed and all(run.class_shares for run in group.completed)]
    rows: list[Sequence[Cell]] = [(group.label, *map(group.score, names)) for group in scored]
    is_one_test = len({run.class_shares for group in scored for run in group.completed}) == 1
    if is_one_test and (scores := scored[0].completed[0].scores()):
        tally = scores.tally
        share, classes = tally.majority("accuracy"), len(tally.support)
        guessed = (share, 1 / classes, 2 * share / (1 + share) / classes)
        rows.append(("Always the commonest class", *(Spread((value,)) for value in guessed)))
    columns = [Column("Setting", "setting"), *(Column(heading, name, percent) for name, heading in names.items())]
    return Table(columns, rows, f"On the test images, for {which_model(scored)}.")


def recall_table(groups: Sequence[Group]) -> Table:
    if not (shown := _comparable(groups)):
        return Table([], [])
    first, classes = shown[0].test_scores[0].tally, shown[0].runs[0].info["classes"]

    def recall(group: Group, label: int) -> Spread | None:
        values = tuple(scores.tally.recalls[label] for scores in group.test_scores if label in scores.tally.recalls)
        return Spread(values) if values else None

    images = {label: number // _models(shown[0]) for label, number in first.support.items()}
    rows = [
        (classes[label], images[label], *(recall(group, label) for group in shown))
        for label in sorted(first.recalls, key=first.recalls.__getitem__)
    ]
    columns = [
        Column("Class", "class"),
        Column("Test images", "images", count),
        *_setting_columns(shown, "Test recall"),
    ]
    return Table(
        columns,
        rows,
        f"The share of each class's test images that is recognised, weakest first.{_omitted(groups, shown)}",
    )


def site_scores(group: Group, metric: str) -> dict[int, Spread]:
    name, values = metric.removeprefix("test_"), dict[int, list[float]]()
    for scores in group.test_scores:
        for client, score in scores.sites.items():
            values.setdefault(client, []).append(getattr(score, name))
    return {client: Spread(tuple(each)) for client, each in values.items()}


def site_table(groups: Sequence[Group], metric: str) -> Table:
    shown = [group for group in _comparable(groups) if group.test_scores[0].sites]
    if not shown or not (run := shown[0].runs[0]).info.get("client_names"):
        return Table([], [])
    shown = [group for group in shown if group.runs[0].info.get("client_names") == run.info["client_names"]]
    by_group, first = [site_scores(group, metric) for group in shown], shown[0].test_scores[0].sites
    rows = [
        (run.client_name(client), first[client].images, *(scores.get(client) for scores in by_group))
        for client in sorted(first, key=lambda client: by_group[0][client].mean)
    ]
    what = "Balanced accuracy" if metric == "balanced_accuracy" else "Accuracy"
    caption = f"{what} on each site's own test images, worst first."
    if not all(score.images for score in first.values()):
        caption += " Where a site has none, it is estimated from the recall of the classes that the site holds."
    elif statistics.median(score.images for score in first.values()) < 100:
        caption += " With so few images, a difference of several points can be chance."
    columns = [Column("Site", "site"), Column("Own test images", "images", count), *_setting_columns(shown, what)]
    return Table(columns, rows, caption + _omitted(groups, shown))


def confusion_chart(groups: Sequence[Group]) -> Chart | None:
    scored = [g for g in groups if g.has_test_scores and len(g.runs[0].info["classes"]) <= _MOST_MATRIX_CLASSES]
    panels = []
    for group in scored if len(scored) <= _MOST_MATRICES else ():
        classes, axes = group.runs[0].info["classes"], new_axes(group.label if len(groups) > 1 else "", height=4.0)
        counts = Tally.joined(scores.tally for scores in group.test_scores).matrix(len(classes))
        shares = np.rint(100 * counts / counts.sum(axis=1, keepdims=True).clip(min=1)).astype(int)
        axes.grid(False)
        draw_confusion(axes, counts, classes, shares)
        panels.append(axes)
    caption = "A row is a true class, and its cells say in percent what its images were taken for, over all seeds."
    return Chart.of("Confusion", caption, panels) if panels else None


def _models(group: Group) -> int:
    """Training alone, the server scores every client's model on all its test images."""
    return group.config.num_clients if group.mode.isolated and group.runs[0].info.get("data") else 1


def _comparable(groups: Sequence[Group]) -> list[Group]:
    """The federated settings come first, since the rows are ordered by the first."""
    scored = sorted((group for group in groups if group.has_test_scores), key=lambda group: group.mode.is_baseline)
    return [g for g in scored if g.runs[0].info["classes"] == scored[0].runs[0].info["classes"]][:_MOST_SETTINGS]


def _setting_columns(groups: Sequence[Group], what: str) -> list[Column]:
    return [Column(f"{group.label if len(groups) > 1 else what}, %", group.label, percent) for group in groups]


def _omitted(groups: Sequence[Group], shown: Sequence[Group]) -> str:
    return f" It shows {len(shown)} of the {len(groups)} settings." if len(shown) < len(groups) else ""
