"""The ClientApp. On a device, Flower imports this anew for every message, so all that is heavy is imported late."""

import gc
import sys
from logging import WARNING
from pathlib import Path

from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import log
from flwr.common.constant import ErrorCode

from fedflower.client.answers import answer
from fedflower.client.ray_pool import mend_flowers_pool
from fedflower.client.warm import TrainerError, WarmTrainer, idle_seconds

app = ClientApp()


@app.query()
def query(message: Message, context: Context) -> Message:
    if "farewell" not in message.content["config"]:
        return _reply(MessageType.QUERY, message, context)
    if trainer := _warm_trainer(context):
        trainer.dismiss()
    return Message(RecordDict(), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    return _reply(MessageType.TRAIN, message, context)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    return _reply(MessageType.EVALUATE, message, context)


def _reply(kind: str, message: Message, context: Context) -> Message:
    if not (trainer := _warm_trainer(context)):
        return Message(answer(kind, message.content, context.node_config), reply_to=message)
    try:
        return Message(trainer.answer(kind, message.content), reply_to=message)
    except TrainerError as error:
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message)


def _warm_trainer(context: Context) -> WarmTrainer | None:
    """None where this process does the work itself. A Ray worker lasts anyway."""
    if Path(sys.argv[0]).name != "flwr-clientapp" or not idle_seconds(context.node_config):
        return None
    gc.freeze()  # this process is about to end, and a last collection of all Flower's modules is wasted time
    try:
        return WarmTrainer(context)
    except OSError as error:
        log(WARNING, "Every message will import PyTorch again: %s", error)
        return None


mend_flowers_pool()
