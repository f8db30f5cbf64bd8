"""The search. It changes one thing at a time on short runs, and takes the best few to their full length."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from fedflower.base.errors import InputError, RunError
from fedflower.strategies import FedAvg, Gossip
from fedflower.studies.recommend.family import Candidate, Family
from fedflower.studies.recommend.question import Settings
from fedflower.studies.recommend.trials import Result, Trials
from fedflower.studies.run_configs import identity_of

EXTENDED, FINALISTS = 4, 2
TIE = 0.005
"""Within this much of the best validation score, the faster candidate wins or, without links, the leaner one."""

_LEAST_ROUNDS = 3
"""A shorter candidate cannot stop after a third, so it would beat the others' thirds with more training."""

MODES: list[Settings] = [{"strategy": FedAvg.name, "fraction-train": share} for share in (1.0, 0.5, 0.25)]
MODES += [{"strategy": Gossip.name, "topology": graph} for graph in ("exp", "ring")]
_CODECS: list[Settings] = [
    {"compression": "none"},
    {"compression": "int8"},
    {"compression": "top-k", "top-k-share": 0.05},
]
_EPOCHS: list[Settings] = [{"local-epochs": epochs} for epochs in (1, 2, 5)]
_WEIGHTINGS: list[Settings] = [{"weighting": "examples"}, {"weighting": "uniform"}]


def best_of(results: Sequence[Result], score: Callable[[Result], float | None] = lambda result: result.score) -> Result:
    scored = [(value, result) for result in results if (value := score(result)) is not None]
    highest = max(value for value, _ in scored)
    near = (pair for pair in scored if pair[0] >= highest - TIE)
    return min(near, key=lambda pair: (pair[1].cost, -pair[0]))[1]


def rounded(rate: float) -> float:
    """To a grid with four rates per factor of ten, so that no two trials are all but equal."""
    return float(f"{10 ** (round(4 * math.log10(min(rate, 100))) / 4):.2g}")


def starting_point(family: Family) -> Candidate:
    """The plainest candidate or, where the hours cut that one short, the plainest that gets about as far as any."""
    sparing: list[Settings] = [{**codec, **mode} for mode in MODES[:3] for codec in _CODECS]
    found, refusals = list[Candidate](), []
    for changes in [*sparing, *({**each, **_equal_work(family)} for each in sparing)]:
        for weighting in _WEIGHTINGS:
            try:
                found.append(family.candidate(family.question.free({**changes, **weighting})))
                break
            except InputError as refusal:
                refusals.append(str(refusal).rstrip("."))
        if found and not found[-1].is_cut_by_time:
            break
    if not found:
        raise InputError(f"No candidate can run: {refusals[-1]}.")
    found = [candidate for candidate in found if candidate.rounds >= _LEAST_ROUNDS] or found
    return next(candidate for candidate in found if candidate.images >= max(each.images for each in found) / 2)


def _equal_work(family: Family) -> Settings:
    """Half an epoch of the average site. With equal steps, no large site holds up the round."""
    steps = round(family.images / family.config.num_clients / family.config.batch_size / 2)
    return {} if "local-epochs" in family.question.given else {"local-steps": max(1, steps)}


def _varied(ranked: list[Result]) -> list[Result]:
    """Short trials misjudge local work, which bends the curve. So one amount of it leads in at most half the places."""
    seen, leading, others = Counter[tuple[int, int]](), list[Result](), list[Result]()
    for result in ranked:
        work = result.candidate.config.local_epochs, result.candidate.config.local_steps
        seen[work] += 1
        (leading if seen[work] <= EXTENDED // 2 else others).append(result)
    return leading + others


class Search:
    def __init__(self, family: Family, trials: Trials, most: int, is_late: Callable[[], bool] = lambda: False) -> None:
        """It tries up to `most` candidates, and no further ones once it `is_late`."""
        self.family, self.trials, self.most, self._is_late = family, trials, most, is_late
        self.early: dict[str, Result] = {}
        self.full: dict[str, Result] = {}
        self._least_rounds = _LEAST_ROUNDS

    def finalists(self) -> list[Result]:
        start = starting_point(self.family)
        self._least_rounds = min(_LEAST_ROUNDS, start.rounds)
        self._try(start.changes)
        while len(self.early) < self.most:
            tried = len(self.early)
            for axis in self._axes():
                leader = self._leader()
                for change in axis(leader):
                    self._try({**leader, **change})
            if len(self.early) == tried:
                break
        for early in _varied(self._ranked(list(self.early.values())))[:EXTENDED]:
            self.full[early.candidate.name] = self.trials.try_out(
                early.candidate, early.candidate.rounds, "Full length"
            )
        if not (ranked := self._ranked(list(self.full.values()))):
            raise RunError("Training diverged with every candidate. Give a lower learning-rate with --set.")
        return ranked[:FINALISTS]

    def _axes(self) -> Iterator[Callable[[Settings], Sequence[Settings]]]:
        def rates(factor: float) -> Callable[[Settings], list[Settings]]:
            def around(leader: Settings) -> list[Settings]:
                rate = cast(float, leader.get("learning-rate", self.family.config.learning_rate))
                return [{"learning-rate": rounded(rate * step)} for step in (1 / factor, factor)]

            return around

        yield rates(3)
        yield lambda _: [*({**epochs, "local-steps": 0} for epochs in _EPOCHS), _equal_work(self.family)]
        yield lambda _: _CODECS
        yield lambda _: MODES
        yield lambda _: _WEIGHTINGS
        yield rates(math.sqrt(3))

    def _try(self, changes: Settings) -> None:
        try:
            candidate = self.family.candidate(self.family.question.free(changes))
        except InputError:  # it does not fit the hours, or the user's other settings
            return
        if candidate.rounds < self._least_rounds or (self.early and self._is_late()):
            return
        if (identity := identity_of(candidate.config)) not in self.early and len(self.early) < self.most:
            stage = f"Trial {len(self.early) + 1} of up to {self.most}"
            self.early[identity] = self.trials.try_out(candidate, candidate.early_rounds, stage)

    def _leader(self) -> Settings:
        """While all have diverged, the one with the lowest learning rate."""
        results = list(self.early.values())
        gentlest = min(results, key=lambda result: result.candidate.config.learning_rate)
        return next(iter(self._ranked(results)), gentlest).candidate.changes

    def _ranked(self, results: list[Result]) -> list[Result]:
        left, ranked = [result for result in results if result.score is not None], []
        while left:
            ranked.append(best_of(left))
            left = [result for result in left if result is not ranked[-1]]
        return ranked
