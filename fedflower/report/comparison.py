"""What a set of runs shows: groups over seeds, their table, and the verdict on gossip against FedAvg."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fedflower.base.errors import InputError
from fedflower.base.machine import in_bytes
from fedflower.report.checks import check_metrics, check_same_data
from fedflower.report.groups import Group, group_runs
from fedflower.report.table import Column, Table, count, percent
from fedflower.report.verdict import Pair, find_pairs, overall_sentence
from fedflower.runs.reader import Run

_UNEVEN_TRAFFIC = 1.25


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    pairs: list[Pair]
    left_out: list[Run]
    """Unfinished runs, which count in no mean."""
    twins: list[Run]
    """Runs that repeat another with one image swapped. They measure stability, and would only double every curve."""

    @property
    def verdicts(self) -> list[str]:
        """A sentence per pair, then one overall. Empty where no gossip group has a FedAvg partner."""
        return [*(pair.sentence for pair in self.pairs), overall_sentence(self.pairs)] if self.pairs else []

    @property
    def notes(self) -> list[str]:
        """What a reader must know before trusting the table and the verdicts."""
        left_out = [f"{describe_unfinished(run)} It is left out of the means." for run in self.left_out]
        twins = [f"Twin runs, with one image swapped, are left out of the tables and curves ({len(self.twins)} runs)."]
        return list(
            dict.fromkeys([*left_out, *(twins if self.twins else ()), *self._unpaired(), *self._uneven_traffic()])
        )

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows of a summary that fits a terminal."""
        columns = [
            Column("Setting", "setting"),
            Column("Seeds", "seeds", count),
            Column("Final accuracy, %", "final", percent),
            Column("Busiest node, per round", "bytes_busiest_node", in_bytes),
            Column("All traffic", "bytes_total", in_bytes),
            Column("Images trained", "images_trained", count),
        ]
        rows = [
            (g.label, len(g.runs), g.accuracy(), _busiest_node(g), g.total("bytes_total"), g.total("images_trained"))
            for g in self.groups
        ]
        table = Table(columns, rows)
        return table.header, table.text_rows

    def _unpaired(self) -> Iterator[str]:
        paired = {pair.gossip for pair in self.pairs}
        alone = [group.label for group in self.groups if group.config.strategy == "gossip" and group not in paired]
        if alone and any(group.config.strategy == "fedavg" for group in self.groups):
            yield (
                f"No verdict for {'; '.join(alone[:4])}{f' and {len(alone) - 4} more' if len(alone) > 4 else ''}: "
                "no finished FedAvg run has the matched clients per round and the same other settings."
            )

    def _uneven_traffic(self) -> Iterator[str]:
        for pair in self.pairs:
            server = _busiest_node(pair.fedavg)
            if pair.factor == 1 and server and (ratio := _busiest_node(pair.gossip) / server) > _UNEVEN_TRAFFIC:
                yield (
                    f"The match is not exact: the busiest client of {pair.gossip.mode_label} moves {ratio:.1f} times "
                    f"the bytes of the server of {pair.fedavg.mode_label}."
                )


def compare_runs(runs: Sequence[Run]) -> Comparison:
    """Group the finished runs by their settings. A run on its own counts whether or not it has finished."""
    counted = [run for run in runs if run.status == "finished" or len(runs) == 1]
    left_out = [run for run in runs if run.status != "finished" and len(runs) > 1]
    if not counted:
        reasons = "".join(f"\n{describe_unfinished(run)}" for run in left_out)
        raise InputError(f"No run has finished, so there is nothing to compare. Report one run at a time.{reasons}")
    for run in counted:
        check_metrics(run)
    check_same_data(counted)
    originals = [run for run in counted if not run.config.substitution]
    twins = [run for run in counted if originals and run.config.substitution]
    groups = group_runs(originals or counted)
    return Comparison(groups, find_pairs(groups), left_out, twins)


def describe_unfinished(run: Run) -> str:
    state = {"running": "is unfinished", "stopped": "was stopped"}.get(run.status, run.status)
    error = str(run.info.get("error") or "").strip().rstrip(".")
    progress = f"after {len(run.metrics)} of {run.config.num_server_rounds} rounds"
    return f"Run {run.path.name} {state} {progress}{f': {error}' if error else ''}."


def _busiest_node(group: Group) -> float:
    return max(group.per_round("bytes_server"), group.per_round("bytes_busiest_client"))
