"""The observers that fill a round's line: who trained, what travelled, how long that took, and the privacy spent."""

from typing import Any

import numpy as np

from fedflower.clock.links import Links
from fedflower.clock.rounds import Clock, Transfers
from fedflower.protocol.events import note
from fedflower.protocol.messages import HAS_STATE, TURNS_PAID
from fedflower.runs.reader import load_run
from fedflower.server.observers.base import FinishedRound, Observer, RunContext
from fedflower.strategies import DROPPED_OUT

_SUMMED = ("images", "seconds_training", "seconds_mixing")
_NOT_AVERAGED = (*_SUMMED, HAS_STATE, TURNS_PAID, "client_accuracy")


class Participation(Observer):
    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        strategy = self.run.strategy
        training, reports = strategy.training, strategy.training.metrics
        total = {name: sum(metrics.get(name, 0) for metrics in reports.values()) for name in _SUMMED}
        failures = {c: f"in evaluation: {why}" for c, why in strategy.evaluation.failures.items() if why != DROPPED_OUT}
        means = {k: v for k, v in training.mean_metrics().items() if k not in _NOT_AVERAGED}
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
            "bytes_uploaded": 0 if self.run.job.traits.is_baseline else sum(strategy.training.uploads.values()),
            "bytes_relayed": strategy.training.relayed_bytes + strategy.evaluation.relayed_bytes,
        }


class RoundClock(Observer):
    """The transfers are noted in any case, so that a report can apply a links table afterwards."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        links, topology = load_run(run.folder).info.get("links"), run.experiment.inputs.topology
        self._clock = links and Clock(Links.from_json(links), run.job.traits, topology, self.config.round_overhead)

    def begin(self) -> None:
        for text in self._clock.links.notes if self._clock else ():
            note(text)

    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        strategy, reports = self.run.strategy, self.run.strategy.training.metrics
        uploads = {} if self.run.job.traits.is_baseline else strategy.training.uploads
        rows = [(c, strategy.downloads[c], uploads.get(c, 0), each.get("images", 0)) for c, each in reports.items()]
        transfers = Transfers(*np.array(rows, dtype=np.int64).reshape(-1, 4).T)
        timed = self._clock.fields(transfers, finished.number) if self._clock else {}
        return {"transfers": transfers.to_json(), **timed}


class PrivacySpent(Observer):
    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        if not (budget := self.run.fleet.budget):
            return {}
        budget.hear_devices(self.run.strategy.training.metrics)
        if not budget.allows(finished.number + 1):
            budget.last_round = finished.number
        return {"epsilon": budget.summary()["epsilon"]}

    def reason_to_end(self) -> str:
        budget = self.run.fleet.budget
        return budget.why_it_ends if budget and budget.last_round is not None else ""
