"""Which of two settings is ahead, in plain words, and gossip against FedAvg at matched bandwidth."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Literal

from fedflower.base.text import counted
from fedflower.report.groups import METHOD, Group
from fedflower.report.paired import paired_interval
from fedflower.report.spread import Interval, Spread
from fedflower.theory import matched_clients

Finding = Literal["ahead", "behind", "unclear", "one seed", "no learning"]

VERDICT_WORDS: dict[Finding, str] = {
    "ahead": "ahead",
    "behind": "behind",
    "unclear": "no clear difference",
    "one seed": "too few seeds",
    "no learning": "neither learned",
}
BANDWIDTHS = {1: "matched bandwidth", 2: "twice the bandwidth"}
UNEVEN = 1.25
"""From this ratio on, a difference in cost is pointed out."""
_COSTS = {"bytes_total": "moves {:.1f} times the bytes", "images_trained": "trains on {:.1f} times the images"}


@dataclass(frozen=True)
class Duel:
    """Two settings that get a verdict against each other."""

    rival: Group
    baseline: Group
    comparisons: int = field(default=1, kw_only=True)
    """How many duels share one setting with this one, and so share the risk of naming a false winner."""

    @cached_property
    def pairs(self) -> list[tuple[float, float]]:
        """Both sides' test scores, for each seed that both have. A seed decides the split and the first model."""
        metric = shared_metric(self.rival, self.baseline)
        one, other = self.rival.by_seed(metric), self.baseline.by_seed(metric)
        return [(one[seed], other[seed]) for seed in one if seed in other]

    @cached_property
    def difference(self) -> Interval:
        """The rival's score minus the baseline's."""
        if len(self.pairs) < 2:
            one, other = scores_of(self.rival, self.baseline)
            return Interval(one.mean - other.mean)
        images = max(run.test_images for run in (*self.rival.runs, *self.baseline.runs))
        return paired_interval([one - other for one, other in self.pairs], self.comparisons, images and 1 / images)

    @property
    def finding(self) -> Finding:
        low, high = self.difference.low, self.difference.high
        if not (self.rival.has_learned or self.baseline.has_learned):
            return "no learning"
        if low is None or high is None:
            return "one seed"
        return "ahead" if low > 0 else "behind" if high < 0 else "unclear"

    @property
    def divergences(self) -> list[str]:
        return [
            f"{name} diverged on {len(group.diverged)} of {counted(len(group.runs), 'seed')}"
            for group, name in zip((self.rival, self.baseline), self.names, strict=True)
            if group.diverged
        ]

    def finding_in_words(self, rival: str, baseline: str) -> str:
        sides, gap = scores_of(self.rival, self.baseline), self.difference
        one, other = (side.mean for side in sides)
        by = " in balanced accuracy" if shared_metric(self.rival, self.baseline) == "balanced_accuracy" else ""
        if 1 < len(self.pairs) < max(len(side.values) for side in sides):
            one, other = map(fmean, zip(*self.pairs, strict=True))
            by += f" on the {len(self.pairs)} seeds that both have"
        scores, low, high = f"{one:.1%} against {other:.1%}{by}", 100 * (gap.low or 0), 100 * (gap.high or 0)
        lead = f"is ahead by {100 * abs(gap.mean):.1f} points"
        few = "one seed gives no verdict" if self.pairs else "there is no verdict without the same seeds on both sides"
        words = {
            "no learning": f"no verdict, since neither did better than guessing the commonest class ({scores})",
            "one seed": f"{scores}, but {few}",
            "unclear": f"no clear difference ({scores}; interval {low:+.1f} to {high:+.1f} points)",
            "ahead": f"{rival} {lead} ({scores}; interval {low:.1f} to {high:.1f})",
            "behind": f"{baseline} {lead} ({other:.1%} against {one:.1%}{by}; interval {-high:.1f} to {-low:.1f})",
        }
        return "; ".join([words[self.finding], *self.divergences])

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
        finding = self.finding_in_words(rival, baseline)
        return f"{rival} against {baseline}{f' ({task})' if task else ''}: {finding}."

    def uneven_costs(self) -> Iterator[str]:
        for metric, wording in _COSTS.items():
            sides = zip((self.rival.total(metric), self.baseline.total(metric)), self.names, strict=True)
            (less, lighter), (more, heavier) = sorted(sides)
            if less and more / less > UNEVEN:
                yield f"{heavier} {wording.format(more / less)} of {lighter}."


@dataclass(frozen=True)
class BandwidthDuel(Duel):
    """Gossip is the rival, and FedAvg the baseline."""

    factor: int
    """FedAvg's clients per round, as a multiple of the graph's matched count."""

    @property
    def compute_ratio(self) -> float | None:
        """Gossip's training images over FedAvg's."""
        gossip, fedavg = self.rival.total("images_trained"), self.baseline.total("images_trained")
        return gossip / fedavg if gossip and fedavg else None

    @property
    def sentence(self) -> str:
        finding = self.finding_in_words("gossip", self.baseline.method.family)
        sides, task = f"{self.rival.mode_label} against {self.baseline.mode_label}", self.rival.task_label()
        compute = _compute_clause([self.compute_ratio], self.baseline.method.family)
        subject = f"{sides} at {BANDWIDTHS[self.factor]}" + (f" ({task})" if task else "")
        return f"{subject}: {finding}{f'; {compute}' if compute else ''}."


def shared_metric(*groups: Group) -> str:
    """Balanced accuracy where the classes are imbalanced, unless a run is too old to have it."""
    is_known = all(group.score("balanced_accuracy") for group in groups)
    return next((g.metric for g in groups if is_known and g.metric != "test_accuracy"), "test_accuracy")


def scores_of(first: Group, second: Group) -> tuple[Spread, Spread]:
    """Both must have been evaluated."""
    one, other = (group.score(shared_metric(first, second)) for group in (first, second))
    assert one and other
    return one, other


def find_bandwidth_duels(groups: Sequence[Group]) -> list[BandwidthDuel]:
    """Each gossip group with the FedAvg groups at 1x and 2x its bandwidth that share its other settings."""
    central = defaultdict[object, list[Group]](list)
    for group in groups:
        if group.mode.is_centralized and group.score():
            central[tuple(group.task.items())].append(group)
    duels = []
    for gossip in groups:
        if gossip.topology is None or gossip.score() is None:
            continue
        clients = gossip.config.num_clients
        matched = matched_clients(gossip.topology, clients)
        factor_by_count = {min(2 * matched, clients): 2, matched: 1}
        partners = [
            (fedavg, factor)
            for fedavg in central[tuple(gossip.task.items())]
            if (factor := factor_by_count.get(int(fedavg.settings["clients-per-round"])))
        ]
        duels += [BandwidthDuel(gossip, *partner, comparisons=len(partners)) for partner in partners]
    return duels


def overall_sentence(duels: Sequence[BandwidthDuel]) -> str:
    outcomes, families = Counter(duel.finding for duel in duels), {duel.baseline.method.family for duel in duels}
    central = families.pop() if len(families) == 1 else "the centralized method"
    if outcomes["no learning"] == len(duels):
        finding = "no verdict, since runs did no better than always guessing the commonest class"
    elif outcomes["one seed"] == len(duels):
        finding = "no verdict, since one seed cannot tell a difference from chance: run two or more"
    elif outcomes["unclear"] == len(duels):
        finding = f"no clear difference between gossip and {central}"
    else:
        phrases: dict[Finding, str] = {
            "ahead": "gossip is ahead in {}",
            "behind": central.replace("{", "{{").replace("}", "}}") + " is ahead in {}",
            "unclear": "there is no clear difference in {}",
            "one seed": "one seed gives no verdict in {}",
            "no learning": "neither side learned in {}",
        }
        (first, most), *others = outcomes.most_common()
        share = f"{most} of {len(duels)} comparisons" if len(duels) > 1 else "the one comparison"
        *leading, last = [phrases[first].format(share), *(phrases[name].format(number) for name, number in others)]
        finding = f"{', '.join(leading)}, and {last}" if leading else last
    compute = _compute_clause([duel.compute_ratio for duel in duels], central)
    return f"Overall, {finding}{f'; {compute}' if compute else ''}."


def _compute_clause(ratios: Sequence[float | None], central: str) -> str:
    known = [ratio for ratio in ratios if ratio]
    if not known:
        return ""
    if all(0.95 < ratio < 1.05 for ratio in known):
        return "both used the same compute"
    side, known = ("gossip", known) if max(known) >= 1.05 else (central, [1 / ratio for ratio in known])
    ends = dict.fromkeys(f"{ratio:.0f}" if ratio >= 9.95 else f"{ratio:.1f}" for ratio in (min(known), max(known)))
    return f"{side} used {' to '.join(ends)} times the compute"
