"""Every method against one that the user names as the baseline."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fedflower.base.errors import InputError
from fedflower.report.groups import METHOD, Group
from fedflower.report.verdict import finding_of, judge

UNEVEN = 1.25
"""From this ratio on, a difference in cost is pointed out."""
_COSTS = {"bytes_total": "moves {:.1f} times the bytes", "images_trained": "trains on {:.1f} times the images"}


@dataclass(frozen=True)
class Duel:
    rival: Group
    baseline: Group

    @property
    def names(self) -> tuple[str, str]:
        return self.rival.describe(self._shared), self.baseline.describe(self._shared)

    @property
    def _shared(self) -> set[str]:
        return {key for key, _ in self.rival.traits.items() & self.baseline.traits.items()} - {METHOD}

    @property
    def sentence(self) -> str:
        rival, baseline = self.names
        task = self.rival.describe_only(self._shared)
        finding = finding_of(self.rival, self.baseline, rival, baseline)
        return f"{rival} against {baseline}{f' ({task})' if task else ''}: {finding}."

    def uneven_costs(self) -> Iterator[str]:
        for metric, wording in _COSTS.items():
            sides = zip((self.rival.total(metric), self.baseline.total(metric)), self.names, strict=True)
            (less, lighter), (more, heavier) = sorted(sides)
            if less and more / less > UNEVEN:
                yield f"{heavier} {wording.format(more / less)} of {lighter}."


def find_duels(groups: Sequence[Group], name: str) -> list[Duel]:
    """`name` is a whole label, or a method, which then meets the others within each task."""
    wanted, scored = " ".join(name.split()).casefold(), [group for group in groups if group.accuracy()]
    for names_of in (
        lambda group: [group.traits[METHOD]],
        lambda group: [group.label],
        lambda group: [str(group.method), group.method.at_any_reach],
    ):
        if baselines := [group for group in scored if wanted in map(str.casefold, names_of(group))]:
            break
    else:
        labels = "; ".join(group.label for group in scored)
        raise InputError(f"The baseline {name!r} is none of the finished settings: {labels:.2000}.")
    is_one_setting = len(baselines) == 1
    return [
        Duel(rival, baseline)
        for baseline in baselines
        for rival in scored
        if rival not in baselines and _test_images(rival) == _test_images(baseline)
        if is_one_setting or rival.has_task_of(baseline)
    ]


def overall_against(duels: Sequence[Duel]) -> str:
    names, found = {duel.baseline.traits[METHOD] for duel in duels}, Counter(judge(d.rival, d.baseline) for d in duels)
    parts = {
        "ahead": found["ahead"],
        "behind": found["behind"],
        "not clearly different": found["unclear"],
        "without a verdict": found["one seed"] + found["no learning"],
    }
    counts = ", ".join(f"{number} {'is' if number == 1 else 'are'} {word}" for word, number in parts.items() if number)
    return f"Against {names.pop() if len(names) == 1 else 'the baseline'}, {counts}."


def _test_images(group: Group) -> object:
    return (group.runs[0].info.get("data") or {}).get("fingerprint"), group.config.eval_samples
