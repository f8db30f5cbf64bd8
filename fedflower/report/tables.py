"""The report's tables."""

from collections.abc import Sequence

from fedflower.base.machine import in_bytes, in_time
from fedflower.report.checks import NUMERIC_METRICS
from fedflower.report.comparison import Comparison
from fedflower.report.groups import Group, varying_keys
from fedflower.report.outliers import outliers_of
from fedflower.report.published import nearest_published
from fedflower.report.settings import show_setting
from fedflower.report.table import Cell, Column, Table, count, percent
from fedflower.report.warnings import named
from fedflower.runs.reader import Run

_SETTING = Column("Setting", "setting")
_ACCURACIES = [
    Column("Final, %", "final", percent),
    Column("Best, %", "best", percent),
    Column("Last 10 rounds, %", "last10", percent),
]
_SUMMARIES = [column.name for column in _ACCURACIES]


def accuracy_table(groups: Sequence[Group]) -> Table:
    columns = [
        _SETTING,
        Column("Seeds", "seeds", count),
        *_ACCURACIES,
        Column("Personalised, final, %", "personalised_final", percent),
        Column("Chosen by validation, %", "selected", percent),
    ]
    rows = [
        (
            *(g.label, len(g.runs), *map(g.accuracy, _SUMMARIES), g.accuracy("final", "personalised_accuracy")),
            g.score("test_accuracy") if g.selects else None,
        )
        for g in groups
    ]
    caption = "Test accuracy of the global model (under gossip, the mean model)."
    if any(len(group.runs) > 1 for group in groups):
        caption += " Each cell is the mean ± the standard deviation over seeds."
    return Table(columns, rows, caption + " The best round is picked on the test images, so it flatters.")


def published_table(groups: Sequence[Group]) -> Table:
    columns = [
        _SETTING,
        Column("Measured final, %", "measured_final", percent),
        Column("Measured best, %", "measured_best", percent),
        Column("Published, %", "published", percent),
        Column("Published ±", "published_spread", percent),
        Column("Where in the paper", "entry"),
        Column("Difference", "difference"),
        Column("Paper", "paper", csv_only=True),
    ]
    rows: list[Sequence[Cell]] = []
    for group in groups:
        if group.runs[0].status == "finished" and (found := nearest_published(group.settings, group.runs[0].info)):
            values = (None if value is None else round(value / 100, 4) for value in (found.percent, found.spread))
            measured = (group.label, group.accuracy(), group.accuracy("best"))
            rows.append((*measured, *values, found.entry, found.difference or None, found.paper))
    papers = " and ".join(dict.fromkeys(f"“{row[-1]}”" for row in rows))
    caption = f"Published in {papers}, without saying whether the values are final or best."
    return Table(columns, rows, caption)


def cost_table(groups: Sequence[Group]) -> Table:
    per_round = [
        Column("Client, per round", "bytes_per_client", in_bytes),
        Column("Busiest client, per round", "bytes_busiest_client", in_bytes),
        Column("Server, per round", "bytes_server", in_bytes),
    ]
    totals = [
        Column("All traffic", "bytes_total", in_bytes),
        Column("Uploaded", "bytes_uploaded", in_bytes),
        Column("Through Flower", "bytes_relayed", in_bytes),
        Column("Images trained", "images_trained", count),
        Column("Time", "seconds", in_time),
    ]
    rows: list[Sequence[Cell]] = [
        (
            group.label,
            *(group.per_round(column.name) for column in per_round),
            *(group.total(column.name) if group.runs[0].curve(column.name) else None for column in totals),
            sum(map(_failed_turns, group.runs)) / len(group.runs),
        )
        for group in groups
    ]
    caption = (
        "Per run. A node's traffic is what the algorithm needs it to send and receive; all traffic counts each "
        "transfer once. What really passed through Flower is less where nodes share a disk."
    )
    return Table([_SETTING, *per_round, *totals, Column("Failed turns", "failed_turns", count)], rows, caption)


def failure_table(groups: Sequence[Group]) -> Table:
    rows: list[Sequence[Cell]] = []
    for run in (run for group in groups for run in group.runs):
        turns_by_reason: dict[str, list[tuple[int, str]]] = {}
        for line in run.metrics:
            for client, reason in (line.get("failures") or {}).items():
                turns_by_reason.setdefault(str(reason), []).append((line["round"], client))
        for reason, turns in turns_by_reason.items():
            clients = sorted({int(client) for _, client in turns})
            rows.append((run.path.name, len(turns), len(clients), turns[0][0], reason, named(run, clients)))
    columns = [
        Column("Run", "run"),
        Column("Turns", "turns", count),
        Column("Clients", "clients", count),
        Column("First round", "first_round", count),
        Column("Reason", "reason"),
        Column("Who", "who"),
    ]
    return Table(columns, rows, "Why clients missed their turn. A turn is one client in one round.")


def outlier_table(groups: Sequence[Group]) -> Table:
    columns = [
        Column("Run", "run"),
        Column("Client", "client"),
        Column("A fault?", "certainty"),
        Column("Strongest sign", "sign"),
        Column("Deviations", "deviations", "{:.1f}".format),
        Column("Turns with that sign", "turns_with_sign", count),
        Column("Turns", "turns", count),
    ]
    rows = [
        (run.path.name, run.client_name(o.client), o.certainty, o.reason, o.deviations, o.turns_beyond, o.turns)
        for run in (run for group in groups for run in group.runs)
        for o in outliers_of(run)
    ]
    caption = (
        "Clients that stand out, by robust standard deviations from the median client. Unusual but sound data can look "
        "the same, so inspect a site before dropping it. Under heavy label skew, a bad site can go unnamed."
    )
    return Table(columns, rows, caption)


def run_table(comparison: Comparison) -> Table:
    columns = [
        Column("Run", "run"),
        _SETTING,
        Column("Status", "status"),
        Column("Seed", "seed", "{:d}".format),
        Column("Rounds", "rounds", count),
        *_ACCURACIES,
    ]
    labelled = [(run, group.label) for group in comparison.groups for run in group.runs]
    rows = [
        (run.path.name, label, run.status, run.config.seed, len(run.metrics), *map(run.accuracy().get, _SUMMARIES))
        for run, label in labelled
    ] + [
        (run.path.name, "left out", run.status, run.config.seed, len(run.metrics), None, None, None)
        for run in comparison.left_out
    ]
    return Table(columns, rows if len(rows) > 1 else [], "Each run, before any mean.")


def round_table(groups: Sequence[Group]) -> Table:
    """The raw numbers behind the curves."""
    names = ("run", "setting", "seed", "round", *NUMERIC_METRICS)
    rows = [
        (run.path.name, group.label, run.config.seed, line["round"], *map(line.get, NUMERIC_METRICS))
        for group in groups
        for run in group.runs
        for line in run.metrics
    ]
    return Table([Column(name, name) for name in names], rows)


def settings_table(groups: Sequence[Group]) -> Table:
    """There is a table only where the labels leave something out."""
    keys = [
        key
        for key in varying_keys([group.settings for group in groups])
        if key != "topology-data"
        and any(key in g.settings and key not in g.traits and (g.arm or key not in g.method.covered) for g in groups)
    ]
    rows = [(group.label, *(show_setting(group.settings.get(key, "")) for key in keys)) for group in groups if keys]
    return Table([_SETTING, *(Column(key, key) for key in keys)], rows, "What else differs between the settings.")


def shared_settings(groups: Sequence[Group]) -> dict[str, str]:
    return {
        key: show_setting(value)
        for key, value in groups[0].settings.items()
        if key != "topology-data" and value != "" and all(group.settings.get(key) == value for group in groups)
    }


def _failed_turns(run: Run) -> int:
    return sum(len(line.get("failed_clients") or ()) for line in run.metrics)
