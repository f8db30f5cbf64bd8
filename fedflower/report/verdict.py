"""Gossip against FedAvg at matched bandwidth, in plain words."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fedflower.report.groups import Group
from fedflower.report.spread import Spread
from fedflower.theory import matched_clients

Winner = Literal["gossip", "fedavg", "unclear", "one seed", "no learning"]
Finding = Literal["ahead", "behind", "unclear", "one seed", "no learning"]

BANDWIDTHS = {1: "matched bandwidth", 2: "twice the bandwidth"}


@dataclass(frozen=True)
class Pair:
    gossip: Group
    fedavg: Group
    factor: int
    """FedAvg's clients per round, as a multiple of the graph's matched count."""
    gossip_accuracy: Spread
    fedavg_accuracy: Spread

    @property
    def outcome(self) -> Winner:
        found = judge(self.gossip, self.fedavg)
        return "gossip" if found == "ahead" else "fedavg" if found == "behind" else found

    @property
    def compute_ratio(self) -> float | None:
        """Gossip's training images over FedAvg's."""
        gossip, fedavg = self.gossip.total("images_trained"), self.fedavg.total("images_trained")
        return gossip / fedavg if gossip and fedavg else None

    @property
    def sentence(self) -> str:
        finding = finding_of(self.gossip, self.fedavg, "gossip", self.fedavg.method.family)
        sides, task = f"{self.gossip.mode_label} against {self.fedavg.mode_label}", self.gossip.task_label()
        compute = _compute_clause([self.compute_ratio], self.fedavg.method.family)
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


def find_pairs(groups: Sequence[Group]) -> list[Pair]:
    """Each gossip group with the FedAvg groups at 1x and 2x its bandwidth that share its other settings."""
    pairs = []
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
                pairs.append(Pair(gossip, fedavg, factor, *scores_of(gossip, fedavg)))
    return pairs


def overall_sentence(pairs: Sequence[Pair]) -> str:
    outcomes, families = Counter(pair.outcome for pair in pairs), {pair.fedavg.method.family for pair in pairs}
    central = families.pop() if len(families) == 1 else "the centralized method"
    if outcomes["no learning"] == len(pairs):
        finding = "no verdict, since runs did no better than always guessing the commonest class"
    elif outcomes["one seed"] == len(pairs):
        finding = "no verdict, since one seed cannot tell a difference from chance: run two or more"
    elif outcomes["unclear"] == len(pairs):
        finding = f"no clear difference between gossip and {central}"
    else:
        phrases: dict[Winner, str] = {
            "gossip": "gossip is ahead in {}",
            "fedavg": central.replace("{", "{{").replace("}", "}}") + " is ahead in {}",
            "unclear": "there is no clear difference in {}",
            "one seed": "one seed gives no verdict in {}",
            "no learning": "a run that did not learn leaves no verdict in {}",
        }
        (first, most), *others = outcomes.most_common()
        share = f"{most} of {len(pairs)} comparisons" if len(pairs) > 1 else "the one comparison"
        *leading, last = [phrases[first].format(share), *(phrases[name].format(number) for name, number in others)]
        finding = f"{', '.join(leading)}, and {last}" if leading else last
    compute = _compute_clause([pair.compute_ratio for pair in pairs], central)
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
