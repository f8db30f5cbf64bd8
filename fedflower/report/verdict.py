"""Gossip against FedAvg at matched bandwidth, in plain words."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fedflower.report.groups import Group
from fedflower.report.spread import Spread
from fedflower.theory import matched_clients

Winner = Literal["gossip", "fedavg", "unclear", "one seed"]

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
        if min(len(self.gossip_accuracy.values), len(self.fedavg_accuracy.values)) < 2:
            return "one seed"
        if self.gossip_accuracy.overlaps(self.fedavg_accuracy):
            return "unclear"
        return "gossip" if self.gossip_accuracy.mean > self.fedavg_accuracy.mean else "fedavg"

    @property
    def compute_ratio(self) -> float | None:
        """Gossip's training images over FedAvg's."""
        gossip, fedavg = self.gossip.total("images_trained"), self.fedavg.total("images_trained")
        return gossip / fedavg if gossip and fedavg else None

    @property
    def sentence(self) -> str:
        gossip, fedavg = self.gossip_accuracy.mean, self.fedavg_accuracy.mean
        scores, lead = f"{gossip:.1%} against {fedavg:.1%}", f"{100 * abs(gossip - fedavg):.1f} points"
        finding = {
            "one seed": f"{scores}, but one seed gives no verdict",
            "unclear": f"no clear difference ({scores}, and the seeds overlap)",
            "gossip": f"gossip is ahead by {lead} ({scores})",
            "fedavg": f"FedAvg is ahead by {lead} ({fedavg:.1%} against {gossip:.1%})",
        }[self.outcome]
        sides, task = f"{self.gossip.mode_label} against {self.fedavg.mode_label}", self.gossip.task_label()
        compute = _compute_clause([self.compute_ratio])
        subject = f"{sides} at {BANDWIDTHS[self.factor]}" + (f" ({task})" if task else "")
        return f"{subject}: {finding}{f'; {compute}' if compute else ''}."


def find_pairs(groups: Sequence[Group]) -> list[Pair]:
    """Each gossip group with the FedAvg groups at 1x and 2x its bandwidth that share its other settings."""
    pairs = []
    for gossip in groups:
        if gossip.topology is None or (gossip_accuracy := gossip.accuracy()) is None:
            continue
        clients = gossip.config.num_clients
        matched = matched_clients(gossip.topology, clients)
        factor_by_count = {min(2 * matched, clients): 2, matched: 1}
        for fedavg in groups:
            if fedavg.config.strategy != "fedavg" or fedavg.task != gossip.task:
                continue
            factor = factor_by_count.get(int(fedavg.settings["clients-per-round"]))
            if factor and (fedavg_accuracy := fedavg.accuracy()):
                pairs.append(Pair(gossip, fedavg, factor, gossip_accuracy, fedavg_accuracy))
    return pairs


def overall_sentence(pairs: Sequence[Pair]) -> str:
    outcomes = Counter(pair.outcome for pair in pairs)
    if outcomes["one seed"] == len(pairs):
        finding = "no verdict, since one seed cannot tell a difference from chance: run two or more"
    elif not outcomes["gossip"] and not outcomes["fedavg"] and not outcomes["one seed"]:
        finding = "no clear difference between gossip and FedAvg"
    else:
        phrases: dict[Winner, str] = {
            "gossip": "gossip is ahead in {}",
            "fedavg": "FedAvg is ahead in {}",
            "unclear": "there is no clear difference in {}",
            "one seed": "one seed gives no verdict in {}",
        }
        (first, most), *others = outcomes.most_common()
        share = f"{most} of {len(pairs)} comparisons" if len(pairs) > 1 else "the one comparison"
        *leading, last = [phrases[first].format(share), *(phrases[name].format(number) for name, number in others)]
        finding = f"{', '.join(leading)}, and {last}" if leading else last
    compute = _compute_clause([pair.compute_ratio for pair in pairs])
    return f"Overall, {finding}{f'; {compute}' if compute else ''}."


def _compute_clause(ratios: Sequence[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio]
    if not known:
        return ""
    if all(0.95 < ratio < 1.05 for ratio in known):
        return "both used the same compute"
    side, known = ("gossip", known) if max(known) >= 1.05 else ("FedAvg", [1 / ratio for ratio in known])
    ends = dict.fromkeys(f"{ratio:.0f}" if ratio >= 9.95 else f"{ratio:.1f}" for ratio in (min(known), max(known)))
    return f"{side} used {' to '.join(ends)} times the compute"
