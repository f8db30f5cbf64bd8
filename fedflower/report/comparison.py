"""What a set of runs shows: groups over seeds, their table, and the verdict on gossip against FedAvg."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fedflower.base.errors import InputError
from fedflower.base.text import first_few
from fedflower.report.baseline import find_duels, overall_against
from fedflower.report.checks import check_same_data, without_repeats
from fedflower.report.digest import Digest, has_diverged
from fedflower.report.groups import Group, group_runs
from fedflower.report.study_facts import StudyFacts
from fedflower.report.tuning import Tuning, tuning_notes
from fedflower.report.verdict import UNEVEN, BandwidthDuel, Duel, find_bandwidth_duels, overall_sentence
from fedflower.report.warnings import MISSES_CLASSES, listed
from fedflower.runs.reader import Run

_IMBALANCED = (
    "The classes are imbalanced, so plain accuracy flatters. Verdicts go by balanced accuracy, the mean recall of the "
    "classes."
)


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    bandwidth_duels: list[BandwidthDuel]
    left_out: list[Digest]
    """Unfinished runs, which count in no mean. One that diverged is not among them."""
    twins: list[Digest]
    """Runs that repeat another with one image swapped. They measure stability, and would only double every curve."""
    duels: list[Duel] = field(default_factory=list)
    """With a baseline, these give the verdicts."""
    tunings: list[tuple[str, Tuning]] = field(default_factory=list)
    """Each tuned arm's label and trials."""

    @property
    def all_duels(self) -> Sequence[Duel]:
        return self.duels or self.bandwidth_duels

    @property
    def duel_by_rival(self) -> dict[Group, Duel]:
        """It is empty where any setting is the rival in several."""
        by_rival = {duel.rival: duel for duel in self.all_duels}
        return by_rival if len(by_rival) == len(self.all_duels) else {}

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
                    *self._divergences(),
                    *tuning_notes(self.tunings),
                    *self._warnings(),
                    *([_IMBALANCED] if any(group.metric != "test_accuracy" for group in self.groups) else ()),
                    *(twins if self.twins else ()),
                    *(note for duel in self.duels for note in duel.uneven_costs()),
                    *(() if self.duels else (*self._unmatched(), *self._uneven_traffic())),
                ]
            )
        )

    def _divergences(self) -> Iterator[str]:
        for group in self.groups:
            if seeds := [str(run.config.seed) for run in group.diverged]:
                yield (
                    f"{group.label} diverged with seed{'s' * (len(seeds) > 1)} {listed(seeds)}, "
                    f"which counts as a random guess: {group.chance:.1%}."
                )

    def _warnings(self) -> Iterator[str]:
        runs = [run for group in self.groups for run in group.runs]
        affected: dict[str, list[str]] = {}
        for run in (run for group in self.groups for run in group.completed):
            for warning in run.warnings:
                affected.setdefault(warning, []).append(run.path.name)
        if len(missing := [warning for warning in affected if warning.startswith(MISSES_CLASSES)]) > 2:
            # Each seed's split starves other classes, and a line for each would bury the other notes.
            affected[f"{MISSES_CLASSES} some class."] = [name for warning in missing for name in affected.pop(warning)]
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
                (duel.rival.busiest_node, f"the busiest client of {duel.rival.mode_label}"),
                (duel.baseline.busiest_node, f"the server of {duel.baseline.mode_label}"),
            ]
            (less, lighter), (more, heavier) = sorted(sides)
            if duel.factor == 1 and less and more / less > UNEVEN:
                yield f"The match is not exact: {heavier} moves {more / less:.1f} times the bytes of {lighter}."


def compare_runs(runs: Sequence[Run], baseline: str = "") -> Comparison:
    """Group the runs that finished or diverged. A run on its own counts however far it has come."""
    counted, left_out = list[Digest](), list[Digest]()
    for run in map(Digest.of, runs):
        (counted if run.status == "finished" or has_diverged(run) or len(runs) == 1 else left_out).append(run)
    if not counted:
        reasons = "".join(f"\n{describe_unfinished(run)}" for run in left_out)
        raise InputError(f"No run has finished, so there is nothing to compare. Report one run at a time.{reasons}")
    counted = without_repeats(counted)
    check_same_data(counted)
    originals = [run for run in counted if not run.config.substitution]
    twins = [run for run in counted if originals and run.config.substitution]
    facts = StudyFacts.about(counted)
    groups = group_runs(originals or counted, facts)
    # There are no duels while the study's baseline has no finished run.
    baseline = baseline.strip() or facts.baseline * any(g.arm == facts.baseline and g.score() for g in groups)
    tunings = [(group.label, tuning) for group in groups if (tuning := facts.tuning_of.get(group.runs[0].path))]
    duels = find_duels(groups, baseline) if baseline else []
    return Comparison(groups, find_bandwidth_duels(groups), left_out, twins, duels, tunings)


def describe_unfinished(run: Digest) -> str:
    state = {"running": "is unfinished", "stopped": "was stopped"}.get(run.status, run.status)
    error = str(run.info.get("error") or "").strip().rstrip(".")
    progress = f"after {run.rounds_done} of {run.config.num_server_rounds} rounds"
    return f"Run {run.path.name} {state} {progress}{f': {error}' if error else ''}."
