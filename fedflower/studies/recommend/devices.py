"""The host that is a fleet of real devices. Its runs lie on the server, and their records are copied here."""

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedflower.base.errors import RunError
from fedflower.blind.methods import obstacle
from fedflower.clock.links import COLUMNS, Links
from fedflower.config import Config
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.preparation import Experiment
from fedflower.launch.progress import Display, RunOutcome
from fedflower.launch.runner import run_remotely
from fedflower.protocol.survey import Describe, FleetFacts, Records, RunRecords
from fedflower.report.recommendation import QUESTION_FILE
from fedflower.runs.atomic import write_bytes
from fedflower.runs.plugin_hashes import plugin_specs
from fedflower.runs.reader import Run
from fedflower.studies.recommend.backbones import BACKBONE_SIZE, backbones_for
from fedflower.studies.recommend.hosts import Host
from fedflower.studies.recommend.question import Question, Settings
from fedflower.training.image_speed import TRAINING_FACTOR

# What Flower itself adds to a round. docs/performance.md has the measurements.
_LEAST_ROUND_SECONDS, _OPEN_SECONDS_PER_SITE, _HIDDEN_SECONDS_PER_SITE = 5.0, 0.5, 3.0
_RIDGE_QUESTIONS = 3
_ON_THE_SERVER = "on-the-server.txt"
_RECORDS = Records().model_dump_json()
_FILES = ("config.toml", "metrics.jsonl", "scores.json", "run.json")  # a folder with the last one counts as a run


@dataclass(frozen=True)
class _FleetInputs(Inputs):
    """Its rows only stand for the numbers of the devices' images, which is all that a forecast reads."""

    facts: FleetFacts | None = None

    @property
    def site_names(self) -> list[str]:
        return [site.name for site in self._facts.sites]

    @property
    def classes(self) -> tuple[str, ...]:
        return self._facts.classes

    def links(self, names: Sequence[str] | None = None) -> Links | None:
        config, sites = self.config, self._facts.sites
        if config.links:
            return super().links(names)
        # The steps of a head take no time to speak of, once its ridge head has cached the features.
        cost = 1.0 if config.is_ridge else 1e-3 if config.train_only == "head" else TRAINING_FACTOR
        columns = [(site.upload, site.download, 0, 1 / cost / site.seconds_per_image[config.model]) for site in sites]
        return Links(*np.array([*columns, (math.inf, math.inf, 0, math.inf)]).T)

    @property
    def _facts(self) -> FleetFacts:
        assert self.facts is not None
        return self.facts


class Devices(Host):
    least_run_seconds = 30.0

    def __init__(self, folder: Path, question: Question, times: bool = True, quiet: bool = False) -> None:
        """Without `times`, it measures neither links nor models."""
        super().__init__(folder, quiet)
        self._question, self._times, self._heard = question, times, set[str]()
        self._goes_on = (folder / QUESTION_FILE).exists()

    @cached_property
    def facts(self) -> FleetFacts:
        config, backbones = self._first_config, backbones_for(self._question)
        models = list(dict.fromkeys([config.model, *backbones])) if self._times else [config.model]
        request = Describe(models=models, times_links=self._times and not config.links)
        label = "Asking the devices about their images" + " and speeds" * self._times
        return self.survey(config, request, FleetFacts, label)

    @cached_property
    def _first_config(self) -> Config:
        """The devices decode their photos only once, for the first survey and for the backbones."""
        question = self._question.sites_only()
        for_backbones = backbones_for(question) and "model" not in question.given
        config = question.config({"image-size": BACKBONE_SIZE, "input-size": 32} if for_backbones else {})
        return config.replace(pretrained=False)

    def inputs(self, config: Config) -> Inputs:
        facts = self.facts
        config = config.replace(devices=facts.devices, num_clients=len(facts.sites))
        # A trial that fell back to the open would show the server what the plan then hides.
        asked = self._question.config().replace(devices=facts.devices, num_clients=len(facts.sites))
        if facts.is_blind and asked.blind_server == "auto" and not obstacle(asked):
            config = config.replace(blind_server="on")
        overhead = config.round_overhead or flower_seconds(config, is_hidden=config.blind_server == "on")
        inputs = Inputs.load(config.replace(round_overhead=overhead))
        rows = [np.arange(sum(site.training_images)) for site in facts.sites]
        return _FleetInputs(inputs.config, None, rows, inputs.topology, facts=facts)

    def class_counts(self, inputs: Inputs) -> Sequence[int]:
        return list(np.sum([site.training_images for site in self.facts.sites], axis=0))

    def identity(self, inputs: Inputs) -> dict[str, Any]:
        """A command that goes on asks again, since the answers in its folder hold only for the same images."""
        facts = self.facts
        if self._goes_on:
            config = self._first_config.replace(devices=facts.devices, num_clients=len(facts.sites))
            request, label = (
                Describe(models=[config.model], times_links=False),
                "Asking whether the images are the same",
            )
            facts = FleetFacts.model_validate_json(self._findings(config, request, label))
        return {"the images": {site.name: site.fingerprint for site in facts.sites}}

    def run_seconds(self, experiment: Experiment, on_the_links: float | None) -> float:
        config = experiment.config
        exchanges = math.ceil(config.num_server_rounds / config.eval_every) + _RIDGE_QUESTIONS * config.fits_ridge
        images = sum(map(sum, (site.training_images for site in self.facts.sites)))
        scoring = sum(site.held_out_images for site in self.facts.sites) / max(1, images)
        return self.least_run_seconds + exchanges * config.round_overhead + (1 + scoring) * (on_the_links or 0)

    def folder_on_the_server(self, run: Run) -> str:
        return (run.path / _ON_THE_SERVER).read_text("utf-8")

    def start_run(self, config: Config, path: Path, display: Display) -> RunOutcome:
        return self._copied(self._submit(config.replace(survey=_RECORDS, links="", output_dir=""), display), path)

    def resume_run(self, run: Run, rounds: int, display: Display) -> RunOutcome:
        request: Settings = {"resume": self.folder_on_the_server(run), "resume-rounds": rounds, "survey": _RECORDS}
        run_remotely({**plugin_specs(run.config), **request}, None, str(self._question.superlink), display)
        return self._copied(display.outcomes[0], run.path)

    def heard(self, note: str) -> None:
        """Nobody would know otherwise what the server sees, or that devices are late or leave images out."""
        if (
            note.startswith(("Waiting", "On ", "After join-timeout", "The head lacks", "The server "))
            and note not in self._heard
        ):
            self._heard.add(note)
            self.say(f"Note: {note}")

    def measured_links(self) -> bytes | None:
        """A links table for later commands."""
        if self.facts.sites[0].upload is None:
            return None
        text = io.StringIO()
        rows = [(s.name, *(f"{(x or 0) / 125_000:.2g}" for x in (s.upload, s.download))) for s in self.facts.sites]
        csv.writer(text).writerows([("client", *COLUMNS[:2]), *((n, float(u), float(d)) for n, u, d in rows)])
        return text.getvalue().encode()

    def _submit(self, config: Config, display: Display) -> RunOutcome:
        run_remotely(config, None, str(self._question.superlink), display)
        return display.outcomes[0]

    def _copied(self, outcome: RunOutcome, path: Path) -> RunOutcome:
        if not outcome.findings:
            raise RunError(outcome.error or "The server has sent no records of its run.")
        records = RunRecords.model_validate_json(outcome.findings)
        write_bytes(path / _ON_THE_SERVER, records.folder.encode())
        for name in filter(records.files.__contains__, _FILES):
            write_bytes(path / name, records.files[name].encode())
        return outcome


def flower_seconds(config: Config, is_hidden: bool) -> float:
    """The SuperLink handles the sites' messages one after the other."""
    per_site = _HIDDEN_SECONDS_PER_SITE if is_hidden else _OPEN_SECONDS_PER_SITE
    return max(_LEAST_ROUND_SECONDS, per_site * config.num_clients)
