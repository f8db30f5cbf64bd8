"""What the confirming runs show, as numbers and in plain sentences."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from fedflower.base.machine import in_bytes, in_time
from fedflower.base.text import counted, printable
from fedflower.privacy.wording import rounded_up
from fedflower.report.breakdown import site_scores
from fedflower.report.groups import Group, bucket, group_runs
from fedflower.report.recommendation import Outcome, SiteGain
from fedflower.report.spread import Spread
from fedflower.report.timing import bottleneck, is_timed
from fedflower.report.warnings import listed
from fedflower.studies.recommend.question import Candidate, Question
from fedflower.studies.recommend.trials import Result
from fedflower.theory import best_participation

FLOWER_SECONDS = "about 5 s"
"""What Flower itself adds to a round on devices. docs/recommend.md has the measurement."""


@dataclass(frozen=True)
class Confirmed:
    """One candidate, over the seeds."""

    results: Sequence[Result]

    @property
    def candidate(self) -> Candidate:
        return self.results[0].candidate

    @cached_property
    def group(self) -> Group:
        return group_runs([result.run for result in self.results])[0]

    @property
    def validation_score(self) -> float:
        return statistics.fmean(result.score or 0 for result in self.results)

    def spread(self, metric: str) -> Spread:
        spread = self.group.score(metric)
        assert spread is not None
        return spread

    def outcome(self, metric: str) -> Outcome:
        group, spread = self.group, self.spread(metric)
        return Outcome(
            name=self.candidate.name,
            score=spread.mean,
            scores=list(spread.values),
            settings=plan_of(self.candidate),
            validation_score=abs(self.validation_score),
            rounds=self.candidate.rounds,
            simulated_seconds=group.total("simulated_seconds") if is_timed(group) else None,
            bytes_total=group.total("bytes_total"),
            bottleneck=bottleneck(group.runs)[0] or None,
        )


def plan_of(candidate: Candidate) -> dict[str, bool | int | float | str]:
    """The keys that make it what it is, with those that were searched even where they are at their defaults."""
    config = candidate.config
    searched = ("strategy", "fraction-train", "topology", "weighting", "compression", "local-epochs", "learning-rate")
    kept = {*config.changes(), *searched, "num-server-rounds"} - {*config.unread_keys(), "output-dir"}
    return {key: value for key, value in config.to_dict().items() if key in kept}


@dataclass(frozen=True)
class Answer:
    question: Question
    best: Confirmed
    runner_up: Confirmed | None
    alone: Confirmed
    pooled: Confirmed
    tried: Sequence[Result]

    @property
    def metric(self) -> str:
        chosen = str(self.question.given.get("select-by"))
        return {"accuracy": "test_accuracy", "balanced-accuracy": "balanced_accuracy"}.get(
            chosen, self.best.group.metric
        )

    @property
    def majority(self) -> float:
        return self.best.group.test_scores[0].tally.majority(self.metric)

    @property
    def has_learned(self) -> bool:
        return self._score.low > self.majority + self._test_error

    @property
    def pays(self) -> bool:
        return self.has_learned and self._score.low > self.alone.spread(self.metric).high

    @cached_property
    def sites(self) -> list[SiteGain]:
        together, apart = (site_scores(each.group, self.metric) for each in (self.best, self.alone))
        name = self.best.group.runs[0].client_name
        images = {client: score.images for client, score in self.best.group.test_scores[0].sites.items()}
        return [
            SiteGain(site=name(c), federated=together[c].mean, alone=apart[c].mean, test_images=images.get(c, 0))
            for c in together
            if c in apart
        ]

    def sentences(self) -> list[str]:
        parts = (self._what_to_run, self._how_surely, self._how_long, self._against_alone, self._against_pooling)
        return [" ".join(part()) for part in (*parts, self._theory, self._what_to_do)]

    @property
    def _score(self) -> Spread:
        return self.best.spread(self.metric)

    @property
    def _test_error(self) -> float:
        """Half the width of a 95% interval, from the number of test images alone. Each share is pulled to a half."""
        tally = self.best.group.test_scores[0].tally
        shares = [(tally.recalls[label], images) for label, images in tally.support.items()]
        shares = shares if self.metric == "balanced_accuracy" else [(tally.accuracy, tally.images)]
        pulled = [((share * images + 1) / (images + 2), images + 2) for share, images in shares]
        return 1.96 * math.sqrt(sum(share * (1 - share) / images for share, images in pulled)) / len(shares)

    def _what_to_run(self) -> Iterator[str]:
        plan = f"{printable(self.best.candidate.name)}, for {counted(self.best.candidate.rounds, 'round')}."
        if not self.has_learned:
            yield f"Nothing learned: no plan clearly beats always guessing the commonest class. The best was {plan}"
        elif self.pays:
            yield f"Run {plan}"
        else:
            is_behind = self._score.high < self.alone.spread(self.metric).low
            how = "better" if is_behind else "about as well"
            yield f"Federating does not pay here, since the sites do {how} alone. The best federated plan is {plan}"

    def _how_surely(self) -> Iterator[str]:
        score, balanced = self._score, self.metric == "balanced_accuracy"
        yield f"It scores {score.mean:.1%} {'balanced ' * balanced}accuracy on the test images, which chose nothing."
        if self.best.group.metric == "balanced_accuracy" and balanced:
            plain = self.best.spread("test_accuracy").mean
            yield f"The classes are imbalanced, so that is the mean recall; plain accuracy is {plain:.1%}."
        if len(score.values) > 1:
            yield f"Its {len(score.values)} seeds range from {score.low:.1%} to {score.high:.1%}."
        else:
            yield "That is one seed, so chance is not ruled out in what follows."
        yield f"Other test images could move it by {_points(self._test_error)}."
        yield f"Always guessing the commonest class scores {self.majority:.1%}."
        if self.runner_up:
            second = self.runner_up.spread(self.metric)
            doubt = ", so the two cannot be told apart" if second.overlaps(score) else ""
            name = printable(self.runner_up.candidate.name)
            yield f"The runner-up by validation ({name}) scores {second.mean:.1%}{doubt}."
        if privacy := self.best.group.runs[0].info.get("privacy"):
            yield f"Each run spends epsilon {rounded_up(privacy['epsilon'])}, which does not cover this search."

    def _how_long(self) -> Iterator[str]:
        question, group = self.question, self.best.group
        traffic = in_bytes(group.total("bytes_total"))
        if not is_timed(group):
            yield f"It moves {traffic}. No links were given, so near ties were ranked by bytes and rounds, not by time."
        else:
            limit = f", of the {in_time(3600 * question.hours)} allowed" if question.hours else ""
            yield f"On your links it takes {in_time(group.total('simulated_seconds'))}{limit}, and moves {traffic}."
            yield f"The bottleneck is {bottleneck(group.runs)[1]}."
            if direct := group.total("simulated_seconds_direct"):
                yield f"With direct links between neighbours it would take {in_time(direct)}."
            if not question.config.round_overhead:
                yield f"Flower's own work adds {FLOWER_SECONDS} a round, which --set round-overhead takes into account."
            links = question.experiment.inputs.links()
            yield from links.notes if links else ()
        late = [run for run in group.runs if (run.best_round or 0) > 0.75 * self.best.candidate.rounds]
        if 2 * len(late) > len(group.runs):
            limit = "--hours" if self.best.candidate.is_cut_by_time else "--passes"
            yield f"It was still improving at the end, so more {limit} may score higher."

    def _against_alone(self) -> Iterator[str]:
        alone = self.alone.spread(self.metric).mean
        side = "behind" if alone <= self._score.mean else "ahead"
        gap = _points(self._score.mean - alone)
        yield f"Training alone, a site's model scores {alone:.1%} on average, {gap} {side}."
        gaining = [_site_name(site) for site in self.sites if site.federated > site.alone]
        others = [_site_name(site) for site in self.sites if site.federated <= site.alone]
        if self.sites:
            names = f": {listed(gaining)}" if gaining and others else ""
            share = f"{len(gaining)} of {len(self.sites)}"
            yield f"Judged on their own mix of classes, {share} sites gain by federating{names}."
        if gaining and others:
            yield f"These do not: {listed(others)}."

    def _against_pooling(self) -> Iterator[str]:
        pooled = self.pooled.spread(self.metric)
        side = "ahead" if pooled.mean >= self._score.mean else "behind"
        doubt = ", though the seeds overlap" if pooled.overlaps(self._score) else ""
        gap = _points(pooled.mean - self._score.mean)
        yield f"Pooling all images in one place scores {pooled.mean:.1%}, {gap} {side}{doubt}."
        if side == "behind":
            yield "Only its learning rate was tuned, so that is not the most that pooling can do."
        if self.best.candidate.is_cut_by_time:
            yield "Neither baseline was held to the hours."

    def _theory(self) -> Iterator[str]:
        clients = self.question.config.num_clients
        yield (
            f"The stability theory of the papers favours FedAvg over gossip, with about "
            f"{best_participation(clients):.0f} of {clients} sites a round. That is a scaling law, which knows nothing "
            "of links."
        )
        best_by_mode: dict[str, float] = {}
        for result in max(bucket(self.tried, _apart_from_the_mode), key=len):
            traits = result.candidate.config.traits
            count = int(result.candidate.config.deciding_settings().get("clients-per-round", 0))
            mode = "gossip" if traits.uses_graph else f"{counted(count, 'site')} a round" if count else traits.label
            if result.score is not None and result.metric != "loss":
                best_by_mode[mode] = max(result.score, best_by_mode.get(mode, 0))
        if len(best_by_mode) > 1:
            scores = ", ".join(f"{score:.1%} with {mode}" for mode, score in best_by_mode.items())
            yield f"In short trials that differed only in that, the validation scores were {scores}."

    def _what_to_do(self) -> Iterator[str]:
        if not self.has_learned:
            yield "Try more --passes or --hours, another model, or more images, and check the labels."
        yield "This command deploys best.toml on your fleet, once that is set up:"


def _apart_from_the_mode(result: Result) -> tuple[object, ...]:
    config = result.candidate.config
    return config.learning_rate, config.local_epochs, config.local_steps, config.compression


def _site_name(gain: SiteGain) -> str:
    return (
        "client " * gain.site.isdecimal()
        + printable(gain.site)
        + (f" ({counted(gain.test_images, 'test image')})" if gain.test_images else "")
    )


def _points(difference: float) -> str:
    return f"{100 * abs(difference):.1f} points"
