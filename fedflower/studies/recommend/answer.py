"""What the confirming runs and the sites show, as numbers and in plain sentences."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedflower.audit.findings import Audit
from fedflower.base.machine import in_bytes, in_time
from fedflower.base.text import counted, first_few, printable
from fedflower.blind.methods import obstacle
from fedflower.clock.rounds import bottleneck_of
from fedflower.config import Scalar
from fedflower.privacy.wording import rounded_up
from fedflower.report.audit_summary import audit_sentences, site_name
from fedflower.report.recommendation import Outcome, SiteGain
from fedflower.studies.recommend import site_table
from fedflower.studies.recommend.confirming import Confirmed, hides_a_head
from fedflower.studies.recommend.devices import flower_seconds
from fedflower.studies.recommend.family import Candidate
from fedflower.studies.recommend.intervals import effective_images, score_interval
from fedflower.studies.recommend.question import Question

_DEALT = ("dirichlet", "labels", "iid")


def plan_of(candidate: Candidate) -> dict[str, Scalar]:
    """The keys that make it what it is, with those that were searched even where they are at their defaults."""
    config = candidate.config
    searched = ("model", "strategy", "fraction-train", "topology", "weighting", "compression", "local-epochs")
    kept = {*config.changes(), *searched, "learning-rate", "num-server-rounds"} - {*config.unread_keys(), "output-dir"}
    return {key: value for key, value in config.to_dict().items() if key in kept}


@dataclass(frozen=True)
class Answer:
    question: Question
    finalists: Sequence[Confirmed]
    pooled: Confirmed | None
    comparisons: site_table.BySeed
    audit: Audit
    notes: Sequence[str]

    @property
    def best(self) -> Confirmed:
        return self.finalists[0]

    @property
    def metric(self) -> str:
        return "balanced_accuracy" if self.question.is_balanced else "accuracy"

    @property
    def majority(self) -> float:
        return self.best.tallies[0].majority(self.metric)

    @cached_property
    def sites(self) -> list[SiteGain]:
        return site_table.site_rows(self.comparisons)

    @cached_property
    def mean(self) -> SiteGain:
        return site_table.mean_row(self.comparisons)

    @cached_property
    def pays(self) -> site_table.Pays:
        """The table decides. Two things that it does not show can only take a yes or a no back to unclear."""
        found = site_table.pays(self.sites, self.mean)
        is_open = not self._has_learned if found == "yes" else bool(self._never_tested_on)
        return "unclear" if is_open else found

    def outcome(self, confirmed: Confirmed) -> Outcome:
        scores, rounds = [getattr(tally, self.metric) for tally in confirmed.tallies], self._timed(confirmed)
        images = effective_images(confirmed.tallies[0].support.values(), self.question.is_balanced)
        scored = [site for site in self.comparisons[0] if site.test_images]
        images /= statistics.fmean([s.clustering for s in scored], [s.test_images for s in scored]) if scored else 1
        return Outcome(
            name=confirmed.candidate.name,
            score=statistics.fmean(scores),
            interval=score_interval(statistics.fmean(scores), images),
            scores=scores,
            settings=plan_of(confirmed.candidate),
            validation_score=abs(confirmed.validation_score),
            rounds=confirmed.candidate.rounds,
            simulated_seconds=sum(fields["simulated_seconds"] for fields in rounds) if rounds else None,
            bytes_total=statistics.fmean(result.total("bytes_total") for result in confirmed.results),
            bottleneck=self._bottleneck(confirmed)[0] or None,
        )

    def baselines(self) -> dict[str, Outcome]:
        found = {"majority": Outcome(name="Always the commonest class", score=self.majority)}
        if self.mean.alone is not None:
            seeds = [site_table.mean_row([sites]).alone or 0 for sites in self.comparisons]
            found["alone"] = Outcome(
                name="Each site alone, on its own test images", score=self.mean.alone, scores=seeds
            )
        return found | ({"pooled": self.outcome(self.pooled)} if self.pooled else {})

    def sentences(self) -> list[str]:
        """The first is the headline, after which the table stands."""
        parts = [self._headline(), self._why(), self._new_site(), self._how_surely(), self._how_long()]
        parts += [iter(audit_sentences(self.audit)), iter(self.notes), self._what_to_do()]
        return [text for part in parts if (text := " ".join(part))]

    @cached_property
    def _outcome(self) -> Outcome:
        return self.outcome(self.best)

    @property
    def _has_learned(self) -> bool:
        return bool(self._outcome.interval and self._outcome.interval[0] > self.majority)

    @cached_property
    def _never_tested_on(self) -> list[str]:
        """The sites that lack a class which the others have. Their own photos cannot show what they gain by it."""
        learnt = {name for site in self.audit.sites for name, count in site.training_images.items() if count}
        pairs = zip(self.audit.sites, self.sites, strict=True)
        return [s.name for s, row in pairs if row.has_own_test_images and not all(s.images[name] for name in learnt)]

    def _headline(self) -> Iterator[str]:
        yield {
            "yes": "Yes, federating pays.",
            "no": "No, federating does not pay here.",
            "unclear": "Unclear whether federating pays.",
        }[self.pays]
        outcome, kind = self._outcome, self.metric.replace("_", " ")
        low, high = outcome.interval or (0, 1)
        name = printable(self.best.candidate.config.model) + " with a ridge head" * self.best.candidate.config.is_ridge
        yield f"The best federated model is {name},"
        yield f"at {outcome.score:.1%} {kind} (95% interval {low:.1%} to {high:.1%})."

    def _why(self) -> Iterator[str]:
        mean = self.mean
        if not self.question.superlink and (partition := self.best.candidate.config.partition) in _DEALT:
            yield f"These are not real sites: the images were dealt to them by partition = {partition}."
        if not self._has_learned:
            yield f"Nothing has clearly learned, since always guessing the commonest class scores {self.majority:.1%}."
        if mean.gain is None or mean.gain_interval is None:
            yield "No site has test images on which to compare it with training alone."
            return
        low, high = (100 * bound for bound in mean.gain_interval)
        images = "its own test images" if mean.has_own_test_images else "the test images, which cover all classes"
        yield (
            f"On {images}, a site {'loses' if mean.gain < 0 else 'gains'} {100 * abs(mean.gain):.1f} points on average "
            f"against training alone (95% interval of the gain {low:+.1f} to {high:+.1f})."
        )
        gaining = [site_name(row.site) for row in self.sites if row.clearly_gains]
        losing = [site_name(row.site) for row in self.sites if row.gain_interval and row.gain_interval[1] < 0]
        if len(gaining) == len(self.sites):
            yield "Every site clearly gains."
        else:
            yield f"The gain is clear at {first_few(gaining)}." if gaining else "No single site clearly gains."
        yield from [f"Training alone is clearly better at {first_few(losing)}."] * bool(losing)
        if self.pays == "unclear" and low > 0 and self._has_learned:
            yield "But more sites lose than gain."
        if lacking := self._never_tested_on:
            yield (
                f"Some classes do not occur at {first_few(map(site_name, lacking))}, so those rows leave them out. "
                "Alone, a site would get every photo of such a class wrong. If it will meet them, it needs the "
                "federated model."
            )

    def _new_site(self) -> Iterator[str]:
        unseen = [row.unseen for row in self.sites if row.unseen is not None]
        if unseen and not self.mean.has_own_test_images:
            yield f"Without a site's images, the model scores {min(unseen):.1%} to {max(unseen):.1%}."
        elif unseen:
            yield (
                f"A new site can expect {min(unseen):.1%} to {max(unseen):.1%}, if it differs from the others as these "
                "sites do. That is what each scores under a model that never saw it."
            )
        elif self.best.candidate.config.dp_level != "none":
            yield "A private plan is not run again without each site, so there is no score for a new one."
        else:
            yield "The plan cannot run with fewer sites, so there is no score for a new one."
        if hides_a_head(config := self.best.candidate.config) and not config.is_ridge:
            yield "Here that model is the frozen head, since a run without a site would show the server its sums."

    def _how_surely(self) -> Iterator[str]:
        outcome, config = self._outcome, self.best.candidate.config
        if not config.is_ridge:
            yield f"The plan is {printable(outcome.name)}, for {counted(self.best.candidate.rounds, 'round')}."
        yield f"The model's score is on {self.best.tallies[0].images:,} test images together, which chose nothing."
        lacking = {name for each in self.best.results for name in each.run.unscored(server_round=each.run.best_round)}
        if silent := [site_name(row.site) for row in self.sites if row.test_images and row.site in lacking]:
            yield f"It lacks those of {first_few(silent)}, from where no score came in that run."
        if len(outcome.scores) > 1:
            yield f"Its {len(outcome.scores)} seeds range from {min(outcome.scores):.1%} to {max(outcome.scores):.1%}."
        elif not config.is_ridge:
            yield "That is one seed, and the intervals leave out the luck of training."
        for second in map(self.outcome, self.finalists[1:]):
            yield f"The runner-up by validation ({printable(second.name)}) scores {second.score:.1%}."
        if self.pooled is self.best:
            yield "Pooling all images in one place would give the same head."
        elif self.pooled:
            yield f"Pooling all images in one place scores {self.outcome(self.pooled).score:.1%}."
        if privacy := self.best.results[0].run.info.get("privacy"):
            yield f"Each run spends epsilon {rounded_up(privacy['epsilon'])}, which does not cover this search."

    def _how_long(self) -> Iterator[str]:
        question, outcome, candidate = self.question, self._outcome, self.best.candidate
        traffic = in_bytes(outcome.bytes_total or 0)
        if outcome.simulated_seconds is None:
            yield f"Training it moves {traffic}. No links were given, so its time on a fleet is not known."
        else:
            links = "your links" if candidate.config.links else "the links as they were measured"
            limit = f", of the {in_time(3600 * question.hours)} allowed" if question.hours else ""
            fetching = " That includes each site's download of the backbone." * (candidate.config.train_only != "all")
            yield f"On {links}, training it takes {in_time(outcome.simulated_seconds)}{limit},"
            yield f"and moves {traffic}.{fetching}"
            if cause := self._bottleneck(self.best)[1]:
                yield f"The bottleneck is {cause}."
            if direct := sum(fields.get("simulated_seconds_direct", 0) for fields in self._timed(self.best)):
                yield f"With direct links between neighbours it would take {in_time(direct)}."
            if not (config := candidate.config).round_overhead:
                seconds = flower_seconds(config, is_hidden=config.blind_server != "off" and not obstacle(config))
                yield f"Flower adds about {seconds:g} s a round, which --set round-overhead takes into account."
            table = self.best.family.experiment.inputs.links()
            yield from table.notes if table and candidate.config.links else ()
        late = [each for each in self.best.results if (each.run.best_round or 0) > 0.75 * candidate.rounds]
        if 2 * len(late) > len(self.best.results) and not candidate.config.is_ridge:
            limit = "--hours" if candidate.is_cut_by_time else "--passes"
            yield f"It was still improving at the end, so more {limit} may score higher."

    def _what_to_do(self) -> Iterator[str]:
        if not self._has_learned:
            yield "Try more --passes or --hours, another model, or more images, and check the labels."
        elif self.pays == "no":
            yield "Let each site train this model on its own folder, which needs no fleet."
            yield "Only a site that has no labelled photos yet would need the federated one."
        elif self.pays == "unclear":
            yield "Federate if one model must serve all sites, or new ones. Otherwise a site may as well train alone."

    def _timed(self, confirmed: Confirmed) -> Sequence[Mapping[str, Any]]:
        """A fleet's own runs have no clock, and may find the backbone already on the devices."""
        lines = [line for line in confirmed.results[0].run.metrics if "simulated_seconds" in line]
        return lines or confirmed.candidate.timed_rounds

    def _bottleneck(self, confirmed: Confirmed) -> tuple[str, str]:
        rounds = [fields for fields in self._timed(confirmed) if fields.get("slowest_client") is not None]
        named = [(fields, self.sites[fields["slowest_client"]].site) for fields in rounds]
        return bottleneck_of(named, confirmed.candidate.config.traits)
