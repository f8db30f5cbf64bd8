"""Every method against one that the user names as the baseline."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from fedflower.base.errors import InputError
from fedflower.report.groups import METHOD, Group, task_axes, varying_keys
from fedflower.report.verdict import Duel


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

    # A large study has many tasks, so each baseline looks only among the groups that agree in what all of them set.
    common = [] if by_label else [key for key in axes if all(key in group.settings for group in scored)]
    rivals, duels, are_baselines = defaultdict[object, list[Group]](list), list[Duel](), set(baselines)

    def place(group: Group) -> object:
        return _test_images(group), *(group.settings[key] for key in common)

    for group in scored:
        if group not in are_baselines:
            rivals[place(group)].append(group)
    for baseline in baselines:
        own = [rival for rival in rivals[place(baseline)] if by_label or share_a_task(rival, baseline)]
        duels += [Duel(rival, baseline, comparisons=len(own)) for rival in own]
    return duels


def overall_against(duels: Sequence[Duel]) -> str:
    names, found = {duel.baseline.traits[METHOD] for duel in duels}, Counter(duel.finding for duel in duels)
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
