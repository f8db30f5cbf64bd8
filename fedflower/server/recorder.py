"""What happens after each round: evaluation, the metrics line, kept models and the checkpoint."""

import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from flwr.serverapp.strategy import Result
from safetensors.torch import save

from fedflower.base import machine
from fedflower.experiment.worker import Worker
from fedflower.protocol.events import RoundEnded, emit, note
from fedflower.protocol.messages import Job
from fedflower.runs.atomic import write_bytes
from fedflower.runs.checkpoint import Checkpoint
from fedflower.runs.folder import append_metrics, kept_model_file
from fedflower.server.hosted_fleet import HostedFleet
from fedflower.strategies import DROPPED_OUT, Model, RoundStrategy, from_record
from fedflower.training.scoring import fixed_sample, score

_EXPORT_SECONDS = 120
_GAP_SAMPLE = 2000


class Recorder:
    def __init__(
        self, folder: Path, job: Job, fleet: HostedFleet, strategy: RoundStrategy, checkpoint: Checkpoint
    ) -> None:
        self.folder, self.fleet, self.strategy, self.checkpoint = folder, fleet, strategy, checkpoint
        self.experiment, self.config = fleet.experiment, fleet.config
        dataset = self.experiment.inputs.dataset
        self._scorer = Worker(self.config, self.experiment.network, dataset, job.mean, job.std) if dataset else None
        self._kept_rounds, self._kept_clients = set(self.config.kept_rounds), set(self.config.kept_clients)
        self._round_began = self._exported_at = time.perf_counter()
        self._reasons_told: set[str] = {DROPPED_OUT}
        self._board: Any = None
        if self.config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=checkpoint.round + 1)

    def on_client_model(self, server_round: int, client: int, model: Model) -> None:
        if server_round in self._kept_rounds and client in self._kept_clients:
            self.export(model, server_round, kept_model_file(self.folder, server_round, client))

    def on_round(self, server_round: int, result: Result) -> None:
        config, evaluation_began = self.config, time.perf_counter()
        model = from_record(result.arrays)
        scores = self._scores(server_round, model, result) if config.evaluates(server_round) else {}
        now = time.perf_counter()
        line = {"round": server_round, "seconds": round(now - self._round_began, 4), **self._training(result), **scores}
        line["timing"]["evaluation"] = round(now - evaluation_began, 4)
        self._round_began = now
        self._tell_failures(line["failures"])
        append_metrics(self.folder, line)
        if self._board:
            for name, value in line.items():
                if isinstance(value, int | float) and name != "round":
                    self._board.add_scalar(name, value, server_round)
        if server_round in self._kept_rounds:
            self.export(model, server_round, kept_model_file(self.folder, server_round))
        if server_round % config.checkpoint_every == 0 or server_round == config.num_server_rounds:
            self._commit(server_round)
            if now - self._exported_at > _EXPORT_SECONDS:  # so that a run that dies still leaves a usable model
                self.export(model, server_round, self.folder / "model.safetensors")
                self._exported_at = now
        emit(RoundEnded(**line, rounds=config.num_server_rounds, failed=len(line["failed_clients"])))

    def export(self, model: Model, server_round: int, file: Path) -> None:
        state = self.experiment.network.stock_state(model, self.experiment.initial_state)
        write_bytes(file, save(state, {"round": str(server_round)}))

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _training(self, result: Result) -> dict[str, Any]:
        training, evaluation, traffic = self.strategy.training, self.strategy.evaluation, self.strategy.traffic()
        total = {
            name: sum(metrics.get(name, 0) for metrics in training.metrics.values())
            for name in ("images", "seconds_training", "seconds_mixing")
        }
        failures = {
            client: f"in evaluation: {why}" for client, why in evaluation.failures.items() if why != DROPPED_OUT
        }
        self.fleet.failing = {client for client, why in training.failures.items() if why != DROPPED_OUT}
        if training.answered:
            self.fleet.seconds_per_client = (total["seconds_training"] + total["seconds_mixing"]) / len(
                training.answered
            )
        line: dict[str, Any] = {
            "train_loss": result.train_metrics_clientapp[training.server_round].get("train_loss"),
            "clients": training.answered,
            "failed_clients": list(training.failures),
            "failures": failures | training.failures,
            "images_trained": int(total["images"]),
            "bytes_per_client": traffic.per_client,
            "bytes_busiest_client": traffic.busiest_client,
            "bytes_server": traffic.server,
            "bytes_total": traffic.total,
            "bytes_relayed": training.relayed_bytes + evaluation.relayed_bytes,
            "timing": {"training": round(total["seconds_training"], 4), "mixing": round(total["seconds_mixing"], 4)},
            **self.strategy.extra_metrics,
        }
        if own := {
            c: metrics["client_accuracy"] for c, metrics in training.metrics.items() if "client_accuracy" in metrics
        }:
            line["client_accuracy"] = own
        return line

    def _scores(self, server_round: int, model: Model, result: Result) -> dict[str, Any]:
        scores: dict[str, Any] = dict(result.evaluate_metrics_clientapp.get(server_round, {}))
        if scorer := self._scorer:
            scorer.network.load(model)
            threads = machine.cores() if scorer.network.device.type == "cpu" else 1
            scores["test_loss"], scores["test_accuracy"] = scorer.score_test(threads)
            if not any(self.fleet.roster.fingerprints.values()):  # else the server does not know what was trained on
                held = np.unique(np.concatenate(self.experiment.inputs.rows))
                sample = scorer.data(scorer.dataset.train, fixed_sample(held, min(_GAP_SAMPLE, len(scorer.test_rows))))
                scores["generalization_gap"] = scores["test_loss"] - score(scorer.network, sample, threads)[0]
        return scores

    def _tell_failures(self, failures: dict[int, str]) -> None:
        for reason, count in Counter(failures.values()).items():
            if reason not in self._reasons_told:
                self._reasons_told.add(reason)
                first = next(client for client, why in failures.items() if why == reason)
                note(f"Client {first}{f' and {count - 1} more' if count > 1 else ''} failed: {reason}")

    def _commit(self, server_round: int) -> None:
        changes = {
            "round": server_round,
            "strategy": self.strategy.snapshot(),
            "state_rounds": self.fleet.state_rounds,
            "device_fingerprints": self.fleet.roster.fingerprints,
        }
        self.checkpoint = self.checkpoint.model_copy(update=changes, deep=True)
        self.checkpoint.commit(self.folder)
        self.fleet.checkpoint_committed()
