"""The observers that write: the metrics, TensorBoard's events, and models."""

import time

from fedflower.runs.folder import append_metrics, kept_model_file
from fedflower.server.observers.base import FinishedRound, Observer, RunContext
from fedflower.strategies import Model

_EXPORT_SECONDS = 120


class MetricsFile(Observer):
    def record(self, finished: FinishedRound) -> None:
        append_metrics(self.run.folder, finished.line)


class TensorBoard(Observer):
    def __init__(self, run: RunContext) -> None:
        from torch.utils.tensorboard import SummaryWriter

        super().__init__(run)
        self._writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.first_round)

    def record(self, finished: FinishedRound) -> None:
        for name, value in finished.line.items():
            if isinstance(value, int | float) and name != "round":
                self._writer.add_scalar(name, value, finished.number)

    def close(self) -> None:
        self._writer.close()


class KeptModels(Observer):
    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._rounds, self._clients = set(self.config.kept_rounds), set(self.config.kept_clients)

    def see_client(self, server_round: int, client: int, model: Model) -> None:
        if server_round in self._rounds and client in self._clients:
            self.run.export(model, server_round, kept_model_file(self.run.folder, server_round, client))

    def record(self, finished: FinishedRound) -> None:
        if finished.number in self._rounds and self.run.fleet.has_the_model:
            self.run.export(finished.model, finished.number, kept_model_file(self.run.folder, finished.number))


class InterimModel(Observer):
    """Writes the model now and then, so that a long run that dies still leaves a usable one."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._exported_at = time.perf_counter()

    def record(self, finished: FinishedRound) -> None:
        if self.run.fleet.has_the_model and time.perf_counter() - self._exported_at > _EXPORT_SECONDS:
            self.run.export(finished.model, finished.number, self.run.folder / "model.safetensors")
            self._exported_at = time.perf_counter()
