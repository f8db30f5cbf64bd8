"""The observers that fill a round's line: who trained, what travelled, how long that took, and the privacy spent."""

from typing import Any

import numpy as np

from fedflower.clock.links import Links
from fedflower.clock.rounds import Clock, Transfers
from fedflower.protocol.events import note
from fedflower.protocol.messages import HAS_STATE, TURNS_PAID
from fedflower.protocol.ridge import WITHHELD
from fedflower.runs.reader import load_run
from fedflower.server.observers.base import FinishedRound, Observer, RunContext
from fedflower.strategies import DROPPED_OUT

_SUMMED = ("images", "seconds_training", "seconds_mixing")
_NOT_AVERAGED = (*_SUMMED, HAS_STATE, TURNS_PAID, WITHHELD, "client_accuracy")


class Participation(Observer):
    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        result = finished.result
        training, reports = result.training, result.training.metrics
        total = {name: sum(metrics.get(name, 0) for metrics in reports.values()) for name in _SUMMED}
        others = [*(("when asked", each) for each in result.questions), ("in evaluation", result.evaluation)]
        failures = {
            client: f"{phase}: {why}"
            for phase, replies in others
            for client, why in replies.failures.items()
            if why != DROPPED_OUT
        }
        means = {k: v for k, v in training.mean_metrics().items() if k not in _NOT_AVERAGED}
        line: dict[str, Any] = {
            "train_loss": None,
            **means,
            **result.extra_metrics,
            "clients": training.answered,
            "failed_clients": list(training.failures),
            "failures": {**failures, **training.failures},
            "images_trained": int(total["images"]),
            "timing": {"training": round(total["seconds_training"], 4), "mixing": round(total["seconds_mixing"], 4)},
        }
        if any(names := self.run.fleet.names):
            line["client_names"] = [names[client] for client in training.answered]
            line["failures_by_name"] = {names[client] or client: why for client, why in line["failures"].items()}
        if idle := [client for client, metrics in reports.items() if not metrics.get("num-examples")]:
            line["idle_clients"] = idle
        if withheld := sum(each.get(WITHHELD, 0) for asked in result.questions for each in asked.metrics.values()):
            line[WITHHELD] = int(withheld)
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


class BytesMoved(Observer):
    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        traffic = finished.result.traffic
        return {
            "bytes_per_client": traffic.per_client,
            "bytes_busiest_client": traffic.busiest_client,
            "bytes_server": traffic.server,
            "bytes_total": traffic.total,
            "bytes_uploaded": traffic.uploaded,
            "bytes_relayed": traffic.relayed,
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
        traffic, reports = finished.result.traffic, finished.result.training.metrics
        rows = [
            (client, down, traffic.uploads[client], reports.get(client, {}).get("images", 0))
            for client, down in traffic.downloads.items()
        ]
        exchanges = len(finished.result.questions) if self.run.fleet.roster.is_blind else 1
        clients, down, up, images = np.array(rows, dtype=np.int64).reshape(-1, 4).T
        transfers = Transfers(clients, down, up, images, max(1, exchanges))
        timed = self._clock.fields(transfers, finished.number) if self._clock else {}
        return {"transfers": transfers.to_json(), **timed}


class PrivacySpent(Observer):
    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        if not (budget := self.run.fleet.budget):
            return {}
        budget.hear_devices(finished.result.training.metrics)
        if not budget.allows(finished.number + 1):
            budget.last_round = finished.number
        return {"epsilon": budget.summary()["epsilon"]}

    def reason_to_end(self) -> str:
        budget = self.run.fleet.budget
        return budget.why_it_ends if budget and budget.last_round is not None else ""
