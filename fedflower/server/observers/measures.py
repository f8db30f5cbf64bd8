"""The observers that fill a round's line: who trained, what travelled, and the scores."""

import time
from typing import Any

import numpy as np

from fedflower.base import machine
from fedflower.experiment.worker import Worker
from fedflower.protocol.messages import HAS_STATE, TEST_SHARE
from fedflower.server.observers.base import FinishedRound, Observer, RunContext
from fedflower.strategies import DROPPED_OUT
from fedflower.training.scoring import fixed_sample, score

_GAP_SAMPLE = 2000
_SUMMED = ("images", "seconds_training", "seconds_mixing")


class Participation(Observer):
    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        strategy = self.run.strategy
        training, reports = strategy.training, strategy.training.metrics
        total = {name: sum(metrics.get(name, 0) for metrics in reports.values()) for name in _SUMMED}
        failures = {c: f"in evaluation: {why}" for c, why in strategy.evaluation.failures.items() if why != DROPPED_OUT}
        means = {k: v for k, v in training.mean_metrics().items() if k not in (*_SUMMED, HAS_STATE, "client_accuracy")}
        line: dict[str, Any] = {
            "train_loss": None,
            **means,
            **{name: float(value) for name, value in strategy.extra_metrics.items()},
            "clients": training.answered,
            "failed_clients": list(training.failures),
            "failures": failures | training.failures,
            "images_trained": int(total["images"]),
            "timing": {"training": round(total["seconds_training"], 4), "mixing": round(total["seconds_mixing"], 4)},
        }
        if any(names := self.run.fleet.names):
            line["client_names"] = [names[client] for client in training.answered]
            line["failures_by_name"] = {names[client] or client: why for client, why in line["failures"].items()}
        if idle := [client for client, metrics in reports.items() if not metrics.get("num-examples")]:
            line["idle_clients"] = idle
        if len(idle) == len(reports):
            line["trained"] = False
        if own := {
            client: metrics["client_accuracy"] for client, metrics in reports.items() if "client_accuracy" in metrics
        }:
            line["client_accuracy"] = own
        if not self.run.fleet.roster.simulation:
            seconds = {
                client: m.get("seconds_training", 0) + m.get("seconds_mixing", 0) for client, m in reports.items()
            }
            line["client_seconds"] = {client: round(value, 3) for client, value in seconds.items()}
        return line


class TrafficMeter(Observer):
    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        strategy = self.run.strategy
        traffic = strategy.traffic()
        return {
            "bytes_per_client": int(traffic.per_client),
            "bytes_busiest_client": int(traffic.busiest_client),
            "bytes_server": int(traffic.server),
            "bytes_total": int(traffic.total),
            "bytes_uploaded": sum(strategy.training.uploads.values()),
            "bytes_relayed": strategy.training.relayed_bytes + strategy.evaluation.relayed_bytes,
        }


class Scores(Observer):
    """From the clients where they hold the test images or personalised models, and otherwise on the server."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        experiment, job, dataset = run.experiment, run.job, run.experiment.inputs.dataset
        self._scorer = dataset and Worker(self.config, experiment.network, dataset, job.mean, job.std, job.traits)

    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        began = time.perf_counter()
        scores = self._scores(finished) if self.config.evaluates(finished.number) else {}
        finished.line["timing"]["evaluation"] = round(time.perf_counter() - began, 4)
        return scores

    def _scores(self, finished: FinishedRound) -> dict[str, Any]:
        scores: dict[str, Any] = dict(self.run.strategy.evaluation.mean_metrics())
        shares = [scores.pop(name) for name in list(scores) if name.startswith(TEST_SHARE)]
        if scorer := self._scorer:
            scorer.network.load(finished.model)
            threads = machine.cores() if scorer.network.device.type == "cpu" else 1
            scores["test_loss"], scores["test_accuracy"] = scorer.score_test(threads)
            shares = scorer.test_shares()
            if not any(
                self.run.fleet.roster.fingerprints.values()
            ):  # else the server does not know what was trained on
                held = np.unique(np.concatenate(self.run.experiment.inputs.rows))
                sample = scorer.data(scorer.dataset.train, fixed_sample(held, min(_GAP_SAMPLE, len(scorer.test_rows))))
                scores["generalization_gap"] = scores["test_loss"] - score(scorer.network, sample, threads)[0]
        return scores | ({"majority_accuracy": max(shares)} if shares else {})
