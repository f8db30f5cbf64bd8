"""Every method against one that the user names as the baseline."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fedflower.base.errors import InputError
from fedflower.report.groups import METHOD, Group, task_axes, varying_keys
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
    by_name = [g for g in scored if wanted in (g.traits[METHOD].casefold(), g.arm.casefold())]
    by_label = [] if by_name else [g for g in scored if wanted == g.label.casefold()]
    baselines = by_name or by_label or [g for g in scored if wanted == g.method.at_any_reach.casefold()]
    if not baselines:
        labels = "; ".join(group.label for group in scored)
        raise InputError(f"The baseline {name!r} is none of the finished settings: {labels:.2000}.")
    axes = task_axes(groups) | set(varying_keys([group.settings for group in baselines]))

    def share_a_task(rival: Group, baseline: Group) -> bool:
        keys = axes & rival.settings.keys() & baseline.settings.keys()
        return all(rival.settings[key] == baseline.settings[key] for key in keys) and rival.has_task_of(baseline)

    return [
        Duel(rival, baseline)
        for baseline in baselines
        for rival in scored
        if rival not in baselines and _test_images(rival) == _test_images(baseline)
        if by_label or share_a_task(rival, baseline)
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
