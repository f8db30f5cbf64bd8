"""A worker's side of a run whose models stay in the workers."""

from collections.abc import Callable

from flwr.app import MetricRecord, RecordDict

from fedflower.client.causes import TellableError, is_simulated
from fedflower.client.resident_mixing import working_bytes
from fedflower.client.resident_models import ResidentModels
from fedflower.experiment.cohorts import bytes_per_client
from fedflower.experiment.worker import Worker
from fedflower.protocol.residence import RESIDENT, Answer, Order
from fedflower.strategies import ReplyWriter
from fedflower.training.device import free_memory

_USABLE_SHARE = 0.8


class ResidentOrders:
    """Serves one run. `train` lets the clients of a message train in their rows of the models."""

    def __init__(self, worker: Worker, train: Callable[[RecordDict, ReplyWriter, ResidentModels], None]) -> None:
        if not is_simulated():
            raise TellableError("a device keeps no models but its own")
        self._worker, self._train = worker, train
        self._models: ResidentModels | None = None

    def carry_out(self, content: RecordDict) -> RecordDict:
        order, reply = Order.read(content), ReplyWriter(content)
        reply.content[RESIDENT] = self._answer(order, content, reply).record()
        return reply.content

    def _answer(self, order: Order, content: RecordDict, reply: ReplyWriter) -> Answer:
        network = self._worker.network
        if order.step == "measure":
            self._models = None
            training = order.cohort_size * bytes_per_client(network, self._worker.config.batch_size)
            usable = _USABLE_SHARE * order.device_share * free_memory(network.device)
            return Answer(room=int(usable - training - working_bytes(network.flat)))
        if order.step == "move in":
            self._models = ResidentModels(order, content, network.flat[network.travelling])
            return Answer()

        models = self._models
        if not models or (models.home, models.last_round) != (order.homes[order.home], order.last_round):
            return Answer(is_lost=True)
        if order.step == "show":
            return Answer(place=models.show(order.shown))
        if order.step == "write":
            for slot, client in enumerate(models.home):
                reply.add(slot, MetricRecord(), models.model(client, order))
            return Answer()
        try:
            models.mix(order, content)
        except FileNotFoundError:
            return Answer(is_lost=True)
        self._train(content, reply, models)
        return models.end_round(order, content, reply)
