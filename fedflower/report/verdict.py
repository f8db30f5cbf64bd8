"""Which of two settings is ahead, in plain words, and gossip against FedAvg at matched bandwidth."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from fedflower.report.groups import METHOD, Group
from fedflower.report.spread import Spread
from fedflower.theory import matched_clients

Finding = Literal["ahead", "behind", "unclear", "one seed", "no learning"]

BANDWIDTHS = {1: "matched bandwidth", 2: "twice the bandwidth"}
UNEVEN = 1.25
"""From this ratio on, a difference in cost is pointed out."""
_COSTS = {"bytes_total": "moves {:.1f} times the bytes", "images_trained": "trains on {:.1f} times the images"}


@dataclass(frozen=True)
class Duel:
    """Two settings that get a verdict against each other."""

    rival: Group
    baseline: Group

    @property
    def finding(self) -> Finding:
        return judge(self.rival, self.baseline)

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
        finding = finding_of(self.rival, self.baseline, "gossip", self.baseline.method.family)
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


def judge(first: Group, second: Group) -> Finding:
    """How `first` stands against `second` on the test images."""
    one, other = scores_of(first, second)
    if not (first.has_learned and second.has_learned):
        return "no learning"
    if min(len(one.values), len(other.values)) < 2:
        return "one seed"
    return "unclear" if one.overlaps(other) else "ahead" if one.mean > other.mean else "behind"


def finding_of(first: Group, second: Group, first_name: str, second_name: str) -> str:
    one, other = (spread.mean for spread in scores_of(first, second))
    by = " in balanced accuracy" if shared_metric(first, second) == "balanced_accuracy" else ""
    scores, lead = f"{one:.1%} against {other:.1%}{by}", f"{100 * abs(one - other):.1f} points"
    return {
        "no learning": f"no verdict, since a run did no better than guessing the commonest class ({scores})",
        "one seed": f"{scores}, but one seed gives no verdict",
        "unclear": f"no clear difference ({scores}, and the seeds overlap)",
        "ahead": f"{first_name} is ahead by {lead} ({scores})",
        "behind": f"{second_name} is ahead by {lead} ({other:.1%} against {one:.1%}{by})",
    }[judge(first, second)]


def find_bandwidth_duels(groups: Sequence[Group]) -> list[BandwidthDuel]:
    """Each gossip group with the FedAvg groups at 1x and 2x its bandwidth that share its other settings."""
    duels = []
    for gossip in groups:
        if gossip.topology is None or gossip.accuracy() is None:
            continue
        clients = gossip.config.num_clients
        matched = matched_clients(gossip.topology, clients)
        factor_by_count = {min(2 * matched, clients): 2, matched: 1}
        for fedavg in groups:
            if not fedavg.mode.is_centralized or fedavg.task != gossip.task:
                continue
            factor = factor_by_count.get(int(fedavg.settings["clients-per-round"]))
            if factor and fedavg.accuracy():
                duels.append(BandwidthDuel(gossip, fedavg, factor))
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
            "no learning": "a run that did not learn leaves no verdict in {}",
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
