"""Simulated time in a report: how long, until which score, and what holds the rounds up."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from fedflower.base.errors import InputError
from fedflower.base.machine import in_time
from fedflower.clock.links import LinkTable
from fedflower.clock.rounds import Clock, Transfers, bottleneck_of
from fedflower.report.digest import Digest
from fedflower.report.groups import Group, stored_topology
from fedflower.report.table import Cell, Column, Table, percent
from fedflower.runs.reader import Run

_SHARE_OF_THE_BEST = 0.9


def retimed(run: Run, table: LinkTable) -> Run:
    """The run as it would have been on other links. Its folder stays as it is."""
    if not all("transfers" in line for line in run.metrics):
        raise InputError(f"{run.path} has no record of each client's transfers, which --links needs. Run it again.")
    links = table.resolve(run.info.get("client_names") or [""] * run.config.num_clients)
    clock = Clock(links, run.traits, stored_topology(run), run.config.round_overhead)
    copy = replace(run, info=run.info | {"links": links.to_json()})
    vars(copy)["metrics"] = [
        {name: value for name, value in line.items() if not name.startswith("simulated_")}
        | clock.fields(Transfers.from_json(line["transfers"]), line["round"])
        for line in run.metrics
    ]
    return copy


def is_timed(group: Group) -> bool:
    return bool(group.completed) and all("simulated_seconds" in run.columns for run in group.completed)


def bottleneck(runs: Sequence[Run]) -> tuple[str, str]:
    delays = [({"simulated_parts": parts}, site) for run in runs for site, parts in Digest.of(run).delays.items()]
    return bottleneck_of(delays, runs[0].traits)


def time_table(groups: Sequence[Group], metric: str, target: float | None) -> Table:
    timed = [group for group in groups if is_timed(group) and group.score(metric)]
    if not timed:
        return Table([], [])
    goal = target or _SHARE_OF_THE_BEST * max(spread.mean for group in timed if (spread := group.score(metric)))
    rows: list[Sequence[Cell]] = [
        (
            group.label,
            group.per_round("simulated_seconds"),
            group.total("simulated_seconds"),
            group.total("simulated_seconds_direct") or None,
            _seconds_to(group, metric, goal),
            bottleneck(group.runs)[1],
        )
        for group in timed
    ]
    columns = [
        Column("Setting", "setting"),
        Column("A round", "seconds_per_round", in_time),
        Column("All rounds", "simulated_seconds", in_time),
        Column("With direct links", "simulated_seconds_direct", in_time),
        Column(f"Until {percent(goal)}%", "seconds_to_target", lambda s: s if isinstance(s, str) else in_time(s)),
        Column("Bottleneck", "bottleneck"),
    ]
    caption = (
        "Simulated from the measured bytes and images. Gossip goes through the server, as it is deployed. "
        f"The target is test {'balanced ' * (metric != 'test_accuracy')}accuracy"
        + ("." if target else f", at {_SHARE_OF_THE_BEST:.0%} of the highest score here; --target sets another.")
    )
    if len({str((run.info["links"], run.config.round_overhead)) for group in timed for run in group.runs}) > 1:
        caption += " These runs do not all share one links table and overhead; --links gives them one table."
    return Table(columns, rows, caption)


def _seconds_to(group: Group, metric: str, goal: float) -> float | str:
    times = []
    for run in group.completed:
        if reached := next((number for number, value in run.curve(metric).items() if value >= goal), None):
            times.append(
                sum(seconds for number, seconds in run.curve("simulated_seconds").items() if number <= reached)
            )
    if len(times) == len(group.runs):
        return statistics.fmean(times)
    return f"{len(times)} of {len(group.runs)} seeds" if times else "never"
