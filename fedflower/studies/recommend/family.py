"""The candidates that train the same weights of one model, and how long each may train."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, islice, takewhile
from typing import Any, Self

from fedflower.base.errors import InputError
from fedflower.config import Config, Scalar
from fedflower.config.automatic import fine_tunes
from fedflower.experiment.forecast import Forecast
from fedflower.experiment.preparation import Experiment
from fedflower.runs.tally import is_imbalanced
from fedflower.strategies import Gossip, Parts, Pooled
from fedflower.studies.recommend.hosts import Host
from fedflower.studies.recommend.question import Question, Settings

_IMAGES_PER_RUN, _PASSES, _FINE_TUNING_PASSES = 150_000, (5, 20), 4
_MOST_ROUNDS, _ROUNDS_PER_PASS = 60, 3  # the larger limit holds
_EVALUATIONS = 9
WITHOUT_FEDERATING: Settings = {
    "compression": "none", "aggregator": "mean", "server-optimizer": "none", "server-learning-rate": 0.0,
    "faulty-clients": "", "dropout-rate": 0.0, "local-steps": 0, "local-epochs": 1, "personalised": "off",
    "dp-level": "none", "dp-epsilon": Config().dp_epsilon, "strategy-options": "",
}  # fmt: skip
"""What a baseline drops. Images that stay in one place need no privacy."""


@dataclass(frozen=True)
class Candidate:
    name: str
    changes: Settings
    config: Config
    timed_rounds: Sequence[Mapping[str, Any]]
    """The clock's forecast. It is empty without links."""
    images: float
    is_cut_by_time: bool

    @property
    def rounds(self) -> int:
        return self.config.num_server_rounds

    @property
    def seconds(self) -> float | None:
        return sum(fields["simulated_seconds"] for fields in self.timed_rounds) if self.timed_rounds else None

    @property
    def early_rounds(self) -> int:
        """About a third, and evaluated. A private run's noise is made for its length, so it cannot be extended."""
        third = self.config.eval_every * max(1, round(self.rounds / self.config.eval_every / 3))
        return third if self.config.dp_level == "none" else self.rounds


@dataclass(frozen=True)
class Family:
    question: Question
    host: Host
    experiment: Experiment
    passes: float | None
    hours: float | None
    """The most that one candidate may take on the links."""

    @classmethod
    def of(cls, question: Question, host: Host, fixed: Settings) -> Self:
        """It raises InputError where the model or its weights cannot be had."""
        config = question.config(fixed)
        inputs = host.inputs(config)
        changes: dict[str, Scalar] = {"image_size": inputs.image_size, "pixel_range": inputs.data_config.pixel_range}
        # The plan must deploy as it was tested, and devices cannot normalize by all sites' pixels.
        if config.is_auto("normalization") and inputs.config.normalization == "dataset":
            changes["normalization"] = "half"
        can_balance = "loss" not in question.given and config.dp_level != "image" and ":" not in config.local_rule
        if can_balance and is_imbalanced(host.class_counts(inputs)):
            changes["loss"] = "balanced"
        experiment = Experiment.prepare(replace(inputs, config=inputs.config.replace(**changes)), inputs.classes)
        passes = question.passes
        if passes is None and "num-server-rounds" not in question.given:
            passes = min(max(round(_IMAGES_PER_RUN / sum(map(len, inputs.rows))), _PASSES[0]), _PASSES[1])
            passes = _FINE_TUNING_PASSES if fine_tunes(experiment.config) else passes
        return cls(question, host, experiment, passes, question.hours if inputs.links() else None)

    @property
    def config(self) -> Config:
        return self.experiment.config

    @cached_property
    def images(self) -> int:
        return sum(map(len, self.experiment.inputs.rows))

    def candidate(self, changes: Settings) -> Candidate:
        """A plan with as many rounds as the passes and the hours allow. It raises InputError if that cannot run."""
        most = max(_MOST_ROUNDS, round(_ROUNDS_PER_PASS * (self.passes or 0)))
        if self.config.is_ridge or "num-server-rounds" in self.question.given:
            most = self.config.num_server_rounds
        config = self.config.replace(**changes, num_server_rounds=most)
        Parts(config).check()
        if config.blind_server == "on" and changes.get("fraction-train", 1) != 1:
            raise InputError("the sums of trials with other sites would give away the parts of those that differ")
        inputs = self.host.inputs(config)
        # Each seed samples other clients, and every one of its runs must fit.
        forecasts = [
            Forecast(replace(self.experiment, inputs=replace(inputs, config=inputs.config.replace(seed=seed))))
            for seed in (config.seed, *self.question.confirming_seeds)
        ]
        per_round = sum(int(forecasts[0].transfers(number).images.sum()) for number in range(1, most + 1)) / most
        rounds = allowed = min(most, max(1, round(self.passes * self.images / per_round))) if self.passes else most
        timed: list[dict[str, Any]] = []
        if inputs.links() and not config.traits.pools_data:
            limit = 3600 * (self.hours or math.inf)
            for forecast in forecasts:
                ends = accumulate(fields["simulated_seconds"] for fields in islice(forecast.timed_rounds(), rounds))
                rounds = len(list(takewhile(lambda end: end <= limit, ends)))
            if not rounds:
                raise InputError(f"not one round fits in --hours {self.question.hours:g}")
            timed = list(islice(forecasts[0].timed_rounds(), rounds))
        config = config.replace(num_server_rounds=rounds, schedule_rounds=config.schedule_rounds or rounds)
        config = config.replace(eval_every=math.ceil(rounds / _EVALUATIONS))
        return Candidate(describe(config), changes, config, timed, per_round * rounds, rounds < allowed)

    def pooled(self, learning_rate: float) -> Candidate:
        """The baseline with the same passes over the images."""
        changes = {**WITHOUT_FEDERATING, "local-rule": "plain", "strategy": Pooled.name, "blind-server": "auto"}
        return replace(self, hours=None).candidate({**changes, "learning-rate": learning_rate})

    def seconds(self, candidate: Candidate) -> float:
        """How long the candidate's run will really take on the host."""
        experiment = replace(self.experiment, inputs=self.host.inputs(candidate.config))
        return self.host.run_seconds(experiment, candidate.seconds)


def describe(config: Config) -> str:
    if config.is_ridge:
        return f"{config.model} with a ridge head"
    traits = config.traits
    parts = [config.model + {"all": "", "head": "'s head", "lora": " with LoRA"}[config.train_only]]
    if traits.uses_graph:
        label = "Gossip" if traits.label == Gossip.label else traits.label
        parts.append(f"{label} on {config.topology.rpartition('/')[2]}")
    elif traits.samples_clients:
        count = config.deciding_settings()["clients-per-round"]
        parts.append(f"{traits.label} with {count} of {config.num_clients} sites a round")
        parts += ["weighted by images"] * (config.weighting == "examples" and "weighting" not in config.unread_keys())
    else:
        parts.append(traits.label)
    if config.compression != "none":
        share = f" {100 * config.top_k_share:g}%" * ("top-k-share" not in config.unread_keys())
        parts.append(f"{config.compression}{share} compression")
    if not traits.is_baseline:
        number, unit = (config.local_steps, "step") if config.local_steps else (config.local_epochs, "epoch")
        parts.append(f"{number} local {unit}{'s' * (number > 1)}")
    return ", ".join([*parts, f"learning rate {config.learning_rate:g}"])
