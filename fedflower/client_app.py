"""The ClientApp. Flower also imports this in processes that never train, so torch is imported late."""

import sys
from typing import Any

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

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
    from fedflower.client.handlers import Request

    return Message(Request(message.content, context.node_config).answer(Request.train), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    from fedflower.client.handlers import Request

    return Message(Request(message.content, context.node_config).answer(Request.evaluate), reply_to=message)


def _let_ray_restart_dead_workers() -> None:
    """Flower keeps handing messages to a dead worker, and has no setting for this. It imports us before any starts."""
    if "flwr.simulation.app" in sys.modules:
        from flwr.simulation.ray_transport.ray_actor import ClientAppActor

        actor: Any = ClientAppActor
        actor._default_options.update(max_restarts=-1, max_task_retries=1)
        actor.__ray_metadata__.method_meta.max_task_retries["terminate"] = 0  # or Ray warns at every shutdown


_let_ray_restart_dead_workers()
