"""What a set of runs shows: groups over seeds, their table, and the verdict on gossip against FedAvg."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fedflower.base.errors import InputError
from fedflower.base.machine import in_bytes
from fedflower.base.text import first_few
from fedflower.report.baseline import find_duels, overall_against
from fedflower.report.checks import check_metrics, check_same_data, without_repeats
from fedflower.report.groups import Group, group_runs
from fedflower.report.method_names import study_of
from fedflower.report.table import Column, Table, count, percent
from fedflower.report.verdict import UNEVEN, BandwidthDuel, Duel, find_bandwidth_duels, overall_sentence
from fedflower.report.warnings import listed, run_warnings
from fedflower.runs.reader import Run

_IMBALANCED = (
    "The classes are imbalanced, so plain accuracy flatters. Verdicts go by balanced accuracy, the mean recall of the "
    "classes."
)


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    bandwidth_duels: list[BandwidthDuel]
    left_out: list[Run]
    """Unfinished runs, which count in no mean."""
    twins: list[Run]
    """Runs that repeat another with one image swapped. They measure stability, and would only double every curve."""
    duels: list[Duel] = field(default_factory=list)
    """With a baseline, these give the verdicts."""

    @property
    def verdicts(self) -> list[str]:
        """A sentence per duel, then one overall. Empty where no gossip group has a FedAvg partner."""
        if self.duels:
            return [*(duel.sentence for duel in self.duels), overall_against(self.duels)]
        duels = self.bandwidth_duels
        return [*(duel.sentence for duel in duels), overall_sentence(duels)] if duels else []

    @property
    def notes(self) -> list[str]:
        """What a reader must know before trusting the table and the verdicts."""
        left_out = [f"{describe_unfinished(run)} It is left out of the means." for run in self.left_out]
        twins = [f"Twin runs, with one image swapped, are left out of the tables and curves ({len(self.twins)} runs)."]
        return list(
            dict.fromkeys(
                [
                    *left_out,
                    *self._warnings(),
                    *([_IMBALANCED] if any(group.metric != "test_accuracy" for group in self.groups) else ()),
                    *(twins if self.twins else ()),
                    *(note for duel in self.duels for note in duel.uneven_costs()),
                    *(() if self.duels else (*self._unmatched(), *self._uneven_traffic())),
                ]
            )
        )

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows of a summary that fits a terminal."""
        columns = [
            Column("Setting", "setting"),
            Column("Seeds", "seeds", count),
            Column("Final accuracy, %", "final", percent),
            Column("Balanced, %", "balanced", percent),
            Column("Busiest node, per round", "bytes_busiest_node", in_bytes),
            Column("All traffic", "bytes_total", in_bytes),
            Column("Images trained", "images_trained", count),
        ]
        rows = [
            (
                *(
                    g.label,
                    len(g.runs),
                    g.accuracy(),
                    None if g.metric == "test_accuracy" else g.accuracy("final", g.metric),
                ),
                *(_busiest_node(g), g.total("bytes_total"), g.total("images_trained")),
            )
            for g in self.groups
        ]
        table = Table(columns, rows).for_reading()
        return table.header, table.text_rows

    def _warnings(self) -> Iterator[str]:
        runs = [run for group in self.groups for run in group.runs]
        affected: dict[str, list[str]] = {}
        for run in runs:
            for warning in run_warnings(run):
                affected.setdefault(warning, []).append(run.path.name)
        for warning, names in affected.items():
            where = "Every run" if len(names) == len(runs) else listed(names)
            yield warning if len(runs) == 1 else f"{where}: {warning}"
        versions = {(spec, found) for run in runs for spec, found in run.info.get("plugins", {}).items()}
        for spec, number in Counter(spec for spec, _ in sorted(versions)).items():
            if number > 1:
                yield f"These runs were trained with {number} different versions of the code of {spec}."

    def _unmatched(self) -> Iterator[str]:
        matched = {duel.rival for duel in self.bandwidth_duels}
        alone = [group.label for group in self.groups if group.mode.uses_graph and group not in matched]
        if alone and any(group.mode.is_centralized for group in self.groups):
            yield (
                f"No verdict for {first_few(alone, 4, '; ')}: "
                "no finished FedAvg run has the matched clients per round and the same other settings."
            )

    def _uneven_traffic(self) -> Iterator[str]:
        for duel in self.bandwidth_duels:
            sides = [
                (_busiest_node(duel.rival), f"the busiest client of {duel.rival.mode_label}"),
                (_busiest_node(duel.baseline), f"the server of {duel.baseline.mode_label}"),
            ]
            (less, lighter), (more, heavier) = sorted(sides)
            if duel.factor == 1 and less and more / less > UNEVEN:
                yield f"The match is not exact: {heavier} moves {more / less:.1f} times the bytes of {lighter}."


def compare_runs(runs: Sequence[Run], baseline: str = "") -> Comparison:
    """Group the finished runs by their settings. A run on its own counts whether or not it has finished."""
    counted = [run for run in runs if run.status == "finished" or len(runs) == 1]
    left_out = [run for run in runs if run.status != "finished" and len(runs) > 1]
    if not counted:
        reasons = "".join(f"\n{describe_unfinished(run)}" for run in left_out)
        raise InputError(f"No run has finished, so there is nothing to compare. Report one run at a time.{reasons}")
    counted = without_repeats(counted)
    for run in counted:
        check_metrics(run)
    check_same_data(counted)
    originals = [run for run in counted if not run.config.substitution]
    twins = [run for run in counted if originals and run.config.substitution]
    groups = group_runs(originals or counted)
    duels = find_duels(groups, baseline) if baseline.strip() else _duels_of_the_study(groups)
    return Comparison(groups, find_bandwidth_duels(groups), left_out, twins, duels)


def _duels_of_the_study(groups: Sequence[Group]) -> list[Duel]:
    """There are no duels while the study's baseline has no finished run."""
    baseline = study_of(groups[0].runs[0]).get("baseline")
    return find_duels(groups, baseline) if baseline and any(group.arm == baseline for group in groups) else []


def describe_unfinished(run: Run) -> str:
    state = {"running": "is unfinished", "stopped": "was stopped"}.get(run.status, run.status)
    error = str(run.info.get("error") or "").strip().rstrip(".")
    progress = f"after {len(run.metrics)} of {run.config.num_server_rounds} rounds"
    return f"Run {run.path.name} {state} {progress}{f': {error}' if error else ''}."


def _busiest_node(group: Group) -> float:
    return max(group.per_round("bytes_server"), group.per_round("bytes_busiest_client"))
