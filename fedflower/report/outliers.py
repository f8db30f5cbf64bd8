"""Clients whose updates or losses stand out from the others', round after round.

A skewed but honest client also differs from the rest, so a sign counts only where it is large in itself, and far
outside the spread among the other clients. docs/methods.md gives the rule, and docs/results.md its error rates.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from fedflower.runs.reader import Run

FEWEST_CLIENTS, _FEWEST_IN_A_ROUND, _FEWEST_TURNS = 5, 3, 5
_NAMED_FROM, _SURE_FROM = 5.0, 8.0  # robust standard deviations
_MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True)
class _Sign:
    wording: str
    is_ratio: bool
    least_excess: float
    """Over the round's median client: a factor for a ratio, or else a difference of cosines."""
    least_spread: float
    """Clients that are all alike must not make a slight difference look large."""


_SIGNS = {
    "received_loss": _Sign("the model that it receives has {:.1f} times the usual loss on its images", True, 2.0, 0.1),
    "update_length": _Sign("its updates are {:.1f} times as long as usual", True, 2.5, 0.1),
    "change_length": _Sign("its model moves {:.1f} times as far as usual", True, 2.5, 0.1),
    "update_direction": _Sign(
        "its updates undo the model's progress (cosine {:.2f} below the usual)", False, 0.2, 0.03
    ),
    "update_agreement": _Sign("its updates oppose the others' (cosine {:.2f} below the usual)", False, 0.35, 0.04),
}


@dataclass(frozen=True)
class Outlier:
    client: int
    reason: str
    deviations: float
    """How far it lies from the median client, in robust standard deviations."""
    turns_beyond: int
    turns: int

    @property
    def certainty(self) -> str:
        return "very likely" if self.deviations >= _SURE_FROM and self.turns_beyond >= 0.8 * self.turns else "possibly"


def outliers_of(run: Run) -> list[Outlier]:
    """Each with its strongest sign. Empty for a run that recorded no signals."""
    by_sign = {name: list(_by_sign(run, name)) for name in _SIGNS}
    # Under gossip, a wild model spoils what its neighbours receive, and moves their models too.
    by_sign["change_length"] = sorted(by_sign["change_length"], key=lambda each: each.deviations)[-1:]
    if run.traits.uses_graph and (by_sign["update_length"] or by_sign["change_length"]):
        del by_sign["received_loss"]
    found = sorted((each for outliers in by_sign.values() for each in outliers), key=lambda each: each.deviations)
    return sorted({each.client: each for each in found}.values(), key=lambda each: each.client)


def _by_sign(run: Run, name: str) -> Iterator[Outlier]:
    sign, excesses = _SIGNS[name], dict[int, list[float]]()
    for line in run.metrics[1:]:  # the first model is the same stranger to every client
        signals = line.get("client_signals") or {}
        if len(signals.get(name, ())) >= _FEWEST_IN_A_ROUND:
            for client, excess in zip(signals["clients"], _excess(signals, name), strict=True):
                excesses.setdefault(client, []).append(excess)
    means = {client: np.mean(values) for client, values in excesses.items() if len(values) >= _FEWEST_TURNS}
    if len(means) < FEWEST_CLIENTS:
        return
    centre = np.median(list(means.values()))
    spread = max(sign.least_spread, _MAD_TO_DEVIATION * np.median(np.abs(np.array(list(means.values())) - centre)))
    least = np.log(sign.least_excess) if sign.is_ratio else sign.least_excess
    # Among more clients, the farthest honest one lies farther out.
    needed = _NAMED_FROM * np.sqrt(max(1, np.log(len(means)) / np.log(12)))
    for client, mean in means.items():
        if mean >= least and (deviations := (mean - centre) / spread) >= needed:
            beyond = sum(excess >= least / 2 for excess in excesses[client])
            reason = sign.wording.format(np.exp(mean) if sign.is_ratio else mean)
            yield Outlier(client, reason, float(deviations), int(beyond), len(excesses[client]))


def _excess(signals: dict[str, list[float]], name: str) -> list[float]:
    """How far each client lies beyond the round's median, on the side that is suspect."""
    values = np.log(np.maximum(signals[name], 1e-12)) if _SIGNS[name].is_ratio else -np.array(signals[name])
    excess = values - median(values.tolist())
    if name.endswith("length"):  # a site with more images takes more steps
        sizes = np.log(np.maximum(signals["images"], 1))
        excess -= np.maximum(0, sizes - median(sizes.tolist()))
    return list(excess.tolist())
