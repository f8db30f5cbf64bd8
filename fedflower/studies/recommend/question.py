"""What `recommend` is asked: the task, the limits, and how long each candidate may train."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any

from fedflower.base.errors import InputError
from fedflower.config import DEVICE_DATA, OPERATIONAL_KEYS, Config, Scalar
from fedflower.data.owners import with_partition
from fedflower.experiment.choices import as_the_model_sees, settle
from fedflower.experiment.forecast import Forecast
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.preparation import Experiment
from fedflower.launch.preflight import local_inputs
from fedflower.runs.plugin_hashes import plugin_hashes
from fedflower.runs.tally import is_imbalanced
from fedflower.strategies import Alone, Gossip, Parts, Pooled

Settings = Mapping[str, Scalar]

# For what the user leaves open. The plan must deploy as it was tested, and devices cannot normalize by all sites'
# pixels. Balanced accuracy is the same as accuracy where the classes are balanced, so one measure serves every seed.
_DEFAULTS: Settings = {
    "validation-share": 0.15, "select-by": "capped-balanced-accuracy", "batch-size": 20, "fraction-train": 1.0,
}  # fmt: skip
_DEFAULT_CLIENTS = 12
_IMAGES_PER_RUN, _PASSES = 150_000, (5, 20)
_MOST_ROUNDS, _ROUNDS_PER_PASS = 60, 3  # the larger limit holds
_EVALUATIONS = 9
_NOT_FOR_BASELINES: Settings = {
    "compression": "none", "aggregator": "mean", "server-optimizer": "none", "server-learning-rate": 0.0,
    "faulty-clients": "", "dropout-rate": 0.0, "local-rule": "plain", "local-steps": 0, "local-epochs": 1,
    "dp-level": "none", "dp-epsilon": Config().dp_epsilon,
}  # fmt: skip


@dataclass(frozen=True)
class Candidate:
    name: str
    changes: Settings
    config: Config
    seconds: float | None
    """Foreseen for all its rounds, on the links."""
    images: float
    is_cut_by_time: bool

    @property
    def rounds(self) -> int:
        return self.config.num_server_rounds

    @property
    def early_rounds(self) -> int:
        """About a third, and evaluated. A private run's noise is made for its length, so it cannot be extended."""
        third = self.config.eval_every * max(1, round(self.rounds / self.config.eval_every / 3))
        return third if self.config.dp_level == "none" else self.rounds


@dataclass(frozen=True)
class Question:
    given: Settings
    """The search leaves these keys as they are."""
    experiment: Experiment
    hours: float | None
    passes: float | None
    seeds: int
    trials: int

    @classmethod
    def of(cls, given: Settings, hours: float | None, passes: float | None, seeds: int, trials: int) -> "Question":
        for name, value in (("--hours", hours), ("--passes", passes)):
            if value is not None and not 0 < value < 1e6:
                raise InputError(f"{name} {value:g} must be a number above 0.")
        config = Config.parse({**_DEFAULTS, "local-epochs": 1, **given})
        if hours and not config.links:
            raise InputError("--hours needs the fleet's link speeds. Add --set links=FILE.")
        if not config.validation_share:
            raise InputError("recommend chooses on validation images, so validation-share must be above 0.")
        if config.traits.is_baseline:
            raise InputError(
                f"recommend runs strategy = {config.strategy} by itself, as a baseline. Leave that key out."
            )
        inputs = local_inputs(_with_its_sites(config))
        if config.is_auto("normalization") and inputs.config.normalization == "dataset":
            inputs = replace(inputs, config=inputs.config.replace(normalization="half"))
        assert inputs.dataset is not None
        inputs.links()
        changes: dict[str, Scalar] = {"image_size": inputs.image_size, "pixel_range": inputs.data_config.pixel_range}
        counts = [int((inputs.dataset.train.labels == label).sum()) for label in range(len(inputs.classes))]
        if (
            is_imbalanced(counts)
            and "loss" not in given
            and config.dp_level != "image"
            and ":" not in config.local_rule
        ):
            changes["loss"] = "balanced"
        experiment = Experiment.prepare(replace(inputs, config=inputs.config.replace(**changes)), inputs.classes)
        if passes is None and "num-server-rounds" not in given:
            passes = min(max(round(_IMAGES_PER_RUN / sum(map(len, inputs.rows))), _PASSES[0]), _PASSES[1])
        return cls(given, experiment, hours, passes, seeds, trials)

    @property
    def config(self) -> Config:
        return self.experiment.config

    @cached_property
    def images(self) -> int:
        return sum(map(len, self.experiment.inputs.rows))

    @property
    def confirming_seeds(self) -> list[int]:
        """Others than the search's, whose luck chose the finalists."""
        return [(self.config.seed + offset) % 2**32 for offset in range(1, self.seeds + 1)]

    def identity(self) -> dict[str, Any]:
        """All that decides the answer."""
        inputs, links = self.experiment.inputs, self.experiment.inputs.links()
        assert inputs.dataset is not None
        return {
            **{key: value for key, value in self.config.changes().items() if key not in OPERATIONAL_KEYS},
            "the keys that are fixed": sorted(set(self.given) - OPERATIONAL_KEYS),
            "the images": inputs.dataset.fingerprint,
            "the link speeds": links and links.to_json(),
            "the code of plug-ins": plugin_hashes(self.config),
            **{f"--{name}": getattr(self, name) for name in ("hours", "passes", "seeds", "trials")},
        }

    def free(self, changes: Settings) -> dict[str, Scalar]:
        """Those of the changes that the user has left to the search."""
        return {key: value for key, value in changes.items() if key not in self.given}

    def candidate(self, changes: Settings) -> Candidate:
        """A plan with as many rounds as the passes and the hours allow. It raises InputError if that cannot run."""
        most = max(_MOST_ROUNDS, round(_ROUNDS_PER_PASS * (self.passes or 0)))
        most = self.config.num_server_rounds if "num-server-rounds" in self.given else most
        config = self.config.replace(**changes, num_server_rounds=most)
        Parts(config).check()
        forecasts = [
            Forecast(self.experiment_of(config.replace(seed=s))) for s in (config.seed, *self.confirming_seeds)
        ]
        per_round = sum(int(forecasts[0].transfers(number).images.sum()) for number in range(1, most + 1)) / most
        rounds = allowed = min(most, max(1, round(self.passes * self.images / per_round))) if self.passes else most
        seconds = None
        if config.links and not config.traits.pools_data:
            # Each seed samples other clients, and every one of its runs must fit.
            limit, ends = 3600 * (self.hours or math.inf), []
            for forecast in forecasts:
                times = (
                    fields["simulated_seconds"]
                    for _, fields in zip(range(rounds), forecast.timed_rounds(), strict=False)
                )
                ends.append(list(takewhile(lambda end: end <= limit, accumulate(times))))
            if not (rounds := min(map(len, ends))):
                raise InputError(f"not one round fits in --hours {self.hours:g}")
            seconds = ends[0][rounds - 1]
        # Training alone, each evaluation scores every site's model.
        evaluations = _EVALUATIONS // 2 if config.traits.isolated else _EVALUATIONS
        config = config.replace(num_server_rounds=rounds, schedule_rounds=config.schedule_rounds or rounds)
        config = config.replace(eval_every=math.ceil(rounds / evaluations))
        return Candidate(describe(config), changes, config, seconds, per_round * rounds, rounds < allowed)

    def baseline(self, kind: type[Alone | Pooled], learning_rate: float) -> Candidate:
        """A baseline with the same passes over the images. A site that trains alone needs no privacy."""
        changes = {**_NOT_FOR_BASELINES, "strategy": kind.name, "learning-rate": learning_rate, "personalised": "off"}
        return replace(self, hours=None).candidate(changes)

    def experiment_of(self, config: Config) -> Experiment:
        return replace(self.experiment, inputs=Inputs.load(config))


def describe(config: Config) -> str:
    traits, parts = config.traits, []
    if traits.uses_graph:
        parts.append(
            f"{'Gossip' if traits.label == Gossip.label else traits.label} on {config.topology.rpartition('/')[2]}"
        )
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


def _with_its_sites(config: Config) -> Config:
    """Data that names its owners has its own split, and its own number of clients."""
    if config.dataset == DEVICE_DATA:
        raise InputError(
            "recommend simulates the fleet, so it needs images here. Give a sample with a folder per site."
        )
    config = with_partition(as_the_model_sees(config))
    if config.is_auto("num-clients") and config.partition != "natural":
        return config.replace(num_clients=min(_DEFAULT_CLIENTS, settle(config).num_clients))
    return config
