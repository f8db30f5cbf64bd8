"""The ClientApp. Flower also imports this in processes that never train, so torch is imported late."""

import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

if TYPE_CHECKING:
    from fedflower.client.handlers import Client

app = ClientApp()


@app.query()
def query(message: Message, context: Context) -> Message:
    from fedflower.client.node import describe
    from fedflower.protocol.nodes import NodeQuery

    asked = NodeQuery.model_validate_json(str(message.content["config"]["query"]))
    report = describe(context.node_config, asked)
    return Message(RecordDict({"config": ConfigRecord({"report": report.model_dump_json()})}), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    return Message(_client(context).train(message.content), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    return Message(_client(context).evaluate(message.content), reply_to=message)


def _client(context: Context) -> "Client":
    # A Ray worker serves many simulated nodes, whose ids play no part in training.
    return _client_with(tuple((key, value) for key, value in context.node_config.items() if key != "partition-id"))


@lru_cache(maxsize=1)
def _client_with(node_config: tuple[tuple[str, Any], ...]) -> "Client":
    from fedflower.client.handlers import Client

    return Client(dict(node_config))


def _let_ray_restart_dead_workers() -> None:
    """Flower keeps handing messages to a dead worker, and has no setting for this. It imports us before any starts."""
    if "flwr.simulation.app" in sys.modules:
        from flwr.simulation.ray_transport.ray_actor import ClientAppActor

        actor: Any = ClientAppActor
        actor._default_options.update(max_restarts=-1, max_task_retries=1)
        actor.__ray_metadata__.method_meta.max_task_retries["terminate"] = 0  # or Ray warns at every shutdown


_let_ray_restart_dead_workers()
