"""The report's tables of costs, faults and settings."""

from collections.abc import Sequence

from fedflower.base.machine import in_bytes, in_time
from fedflower.report.groups import Group, varying_keys
from fedflower.report.published import nearest_published
from fedflower.report.results import SETTING
from fedflower.report.settings import show_setting
from fedflower.report.table import Cell, Column, Table, count, percent
from fedflower.report.warnings import named


def published_table(groups: Sequence[Group]) -> Table:
    columns = [
        SETTING,
        Column("Test, last model, %", "measured_final", percent),
        Column("Test, best round, %", "measured_best", percent),
        Column("Published, %", "published", percent),
        Column("Published ±", "published_spread", percent),
        Column("Where in the paper", "entry"),
        Column("Difference", "difference"),
        Column("Paper", "paper", csv_only=True),
    ]
    rows: list[Sequence[Cell]] = []
    for group in groups:
        is_whole = all(run.status == "finished" for run in group.runs)
        if is_whole and (found := nearest_published(group.all_settings, group.runs[0].info)):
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
            *(group.total(column.name) if column.name in group.completed[0].columns else None for column in totals),
            sum(run.failed_turns for run in group.completed) / len(group.completed),
        )
        for group in groups
        if group.completed
    ]
    caption = (
        "Per run. A node's traffic is what the algorithm needs it to send and receive; all traffic counts each "
        "transfer once. What really passed through Flower is less where nodes share a disk."
    )
    return Table([SETTING, *per_round, *totals, Column("Failed turns", "failed_turns", count)], rows, caption)


def failure_table(groups: Sequence[Group]) -> Table:
    rows = [
        (run.path.name, missed.turns, len(missed.clients), missed.first_round, why, named(run, sorted(missed.clients)))
        for run in (run for group in groups for run in group.runs)
        for why, missed in run.missed_turns.items()
    ]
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
        for o in run.outliers
    ]
    caption = (
        "Clients that stand out, by robust standard deviations from the median client. Unusual but sound data can look "
        "the same, so inspect a site before dropping it. Under heavy label skew, a bad site can go unnamed."
    )
    return Table(columns, rows, caption)


def settings_table(groups: Sequence[Group]) -> Table:
    """There is a table only where the labels leave something out."""
    keys = [
        key
        for key in varying_keys([group.settings for group in groups])
        if key != "topology-data"
        and any(key in g.settings and key not in g.traits and (g.arm or key not in g.method.covered) for g in groups)
    ]
    rows = [(group.label, *(show_setting(group.settings.get(key, "")) for key in keys)) for group in groups if keys]
    return Table([SETTING, *(Column(key, key) for key in keys)], rows, "What else differs between the settings.")


def shared_settings(groups: Sequence[Group]) -> dict[str, str]:
    return {
        key: show_setting(value)
        for key, value in groups[0].settings.items()
        if key != "topology-data" and value != "" and all(group.settings.get(key) == value for group in groups)
    }
