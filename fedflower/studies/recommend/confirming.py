"""Runs the finalists with new seeds, and has the sites compare the best with training alone."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from fedflower.base.errors import InputError
from fedflower.config import Config, Scalar
from fedflower.config.automatic import fine_tunes
from fedflower.protocol.survey import Compare, Comparisons, SiteComparison
from fedflower.runs.scores import BEST_FILE
from fedflower.runs.tally import Tally
from fedflower.strategies import FedAvg
from fedflower.studies.recommend.choosing import FOLDS, Choice
from fedflower.studies.recommend.family import WITHOUT_FEDERATING, Candidate, Family
from fedflower.studies.recommend.hosts import Host
from fedflower.studies.recommend.question import Question
from fedflower.studies.recommend.search import best_of, rounded
from fedflower.studies.recommend.trials import Result, Trials, has_diverged

_BASELINE_RATES = (1.0, 1 / 3, 3.0)
_LEAST_STEPS_ALONE = 200  # a small site could train for that long at no cost
_SEEDS_APART = 1000


def hides_a_head(plan: Config) -> bool:
    """Such a plan must not run without a site, since the difference of the totals would be that site's sums."""
    return plan.blind_server == "on" and plan.fits_ridge and plan.dp_level == "none"


@dataclass(frozen=True)
class Confirmed:
    """One candidate, over the seeds."""

    family: Family
    results: Sequence[Result]

    @property
    def candidate(self) -> Candidate:
        return self.results[0].candidate

    @property
    def validation_score(self) -> float:
        return statistics.fmean(result.score or 0 for result in self.results)

    @property
    def has_diverged(self) -> bool:
        return any(has_diverged(result.run) for result in self.results)

    @property
    def tallies(self) -> list[Tally]:
        """Of the models that validation chose, on the test images."""
        scores = [result.run.scores("best") or result.run.scores("final") for result in self.results]
        if not all(scores):
            raise InputError("No site has a test image. Raise test-share, or add images.")
        return [each.tally for each in scores if each]


class Confirmation:
    def __init__(self, question: Question, host: Host, choice: Choice) -> None:
        self._question, self._host, self._choice, self._trials = question, host, choice, Trials(host)
        self.further_trials: list[Result] = []

    def finalists(self) -> list[Confirmed]:
        """The best comes first. One that diverges with any seed is no plan to trust."""
        confirmed = [
            self._confirm(family, candidate, f"finalist-{place}", place - 1)
            for place, (family, candidate) in enumerate(self._choice.finalists, start=1)
        ]
        if not (sound := [each for each in confirmed if not each.has_diverged]):
            broken = "; ".join(each.candidate.name for each in confirmed)
            raise InputError(
                f"Training diverged with some seeds of: {broken}. Give a lower learning-rate, and another --out."
            )
        means = {each.candidate.name: each.validation_score for each in sound}
        chosen = best_of([each.results[0] for each in sound], lambda result: means[result.candidate.name])
        return sorted(sound, key=lambda each: each.results[0] is not chosen)

    def pooled(self, best: Confirmed) -> Confirmed | None:
        """An exact ridge head is that of the pooled images. Any other needs them all in one place."""
        config = best.candidate.config
        if config.is_ridge or self._question.superlink:
            return best if config.is_ridge and config.dp_level == "none" else None
        candidates = [best.family.pooled(rate) for rate in sorted(self._rates(best))]
        if len(candidates) > 1:
            tuning = [self._trials.try_out(each, each.rounds, "Baseline") for each in candidates]
            self.further_trials += tuning
            sound = [result for result in tuning if result.score is not None]
            candidates = [best_of(sound).candidate] if sound else candidates
        pooled = self._confirm(best.family, candidates[0], "pooled")
        return None if pooled.has_diverged else pooled

    def comparisons(self, best: Confirmed) -> list[list[SiteComparison]]:
        """A list of the sites for each seed."""
        plan, found = best.candidate.config, []
        is_exact = plan.is_ridge and plan.dp_level == "none"
        own: dict[str, Scalar] = {**WITHOUT_FEDERATING, **({} if plan.is_ridge else {"strategy": FedAvg.name})}
        own |= {} if plan.moon_projection else {"local-rule": "plain"}
        if not plan.is_ridge and self._choice.backbone:
            own["head-start"] = "ridge"
        self._host.make_room_for(best.family.experiment)
        for result in best.results:
            run, changes = result.run, self._with_seed(best.candidate, result.run.config.seed)
            request = Compare(
                federated=self._model_file(result, BEST_FILE if run.best_round else "model.safetensors"),
                unseen=self._without_each_site(result) if result is best.results[0] else {},
                penalty=run.metrics[0]["ridge_lambda"] if is_exact or hides_a_head(plan) else None,
                rates=[] if plan.is_ridge else self._rates(best),
                passes=best.family.passes or best.candidate.images / best.family.images,
                least_steps=0 if fine_tunes(plan) else _LEAST_STEPS_ALONE,
                is_balanced=self._question.is_balanced,
            )
            label = "Each site compares that with training alone" + f", seed {run.config.seed}" * (not is_exact)
            found.append(self._host.survey(plan.replace(**changes, **own), request, Comparisons, label).sites)
        return found

    def _confirm(self, family: Family, candidate: Candidate, name: str, place: int = 0) -> Confirmed:
        """Hidden runs share no seed, as in the trials."""
        config, offset = candidate.config, place * _SEEDS_APART * Trials.hides(candidate.config)
        seeds = [(seed + offset) % 2**32 for seed in self._question.confirming_seeds]
        seeds = [config.seed] if config.is_ridge and config.dp_level == "none" else seeds
        self._host.make_room_for(family.experiment)
        results = [self._trials.confirm(candidate, name, self._with_seed(candidate, seed)) for seed in seeds]
        return Confirmed(family, results)

    def _with_seed(self, candidate: Candidate, seed: int) -> dict[str, Scalar]:
        """Sites that were dealt their images keep those of the search, so that each row of the table is one site."""
        config = candidate.config
        if self._question.superlink or config.partition == "natural" or seed == config.seed:
            return {"seed": seed}
        return {"seed": seed, "partition": str(self._choice.tried[0][0].run.path / "partition.json")}

    def _rates(self, best: Confirmed) -> list[float]:
        """A baseline that only borrowed the winner's rate would not be fair. Fine-tuning costs too much to try more."""
        config = best.candidate.config
        if "learning-rate" in self._question.given or fine_tunes(config):
            return [config.learning_rate]
        return [rounded(config.learning_rate * x) if x != 1 else config.learning_rate for x in _BASELINE_RATES]

    def _without_each_site(self, result: Result) -> dict[str, list[int]]:
        """The plan's models that never saw some of the sites, each from as many rounds as validation chose."""
        config, files = result.candidate.config, dict[str, list[int]]()
        if config.is_ridge or config.dp_level != "none" or hides_a_head(config):
            return {}
        folds = min(FOLDS, config.num_clients)
        for fold in range(folds):
            clients = list(range(fold, config.num_clients, folds))
            changes = self._with_seed(result.candidate, result.run.config.seed)
            changes |= {"left-out-clients": ",".join(map(str, clients)), "patience": 0, "keep-checkpoint": False}
            with suppress(InputError):  # as where too few sites are left for a robust aggregator
                self._host.inputs(config.replace(**changes))
                rounds, stage = (
                    result.run.best_round or result.rounds,
                    f"Without part {fold + 1} of {folds} of the sites",
                )
                self.further_trials.append(trial := self._trials.try_out(result.candidate, rounds, stage, changes))
                files |= {} if has_diverged(trial.run) else {self._model_file(trial, "model.safetensors"): clients}
        return files

    def _model_file(self, result: Result, name: str) -> str:
        return f"{self._host.folder_on_the_server(result.run)}/{name}"
