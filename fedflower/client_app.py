"""The ClientApp. Plain `flower-supernode` imports this anew for every message, so all that is heavy comes late."""

import gc
import os
import sys
from logging import WARNING
from pathlib import Path

from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import log
from flwr.common.constant import ErrorCode

from fedflower.base.patches import mend_the_simulation
from fedflower.client.answers import answer
from fedflower.client.causes import cause_of, is_simulated
from fedflower.client.warm import TrainerError, WarmTrainer, idle_seconds

app = ClientApp()


@app.query()
def query(message: Message, context: Context) -> Message:
    return _reply(MessageType.QUERY, message, context)


@app.train()
def train(message: Message, context: Context) -> Message:
    return _reply(MessageType.TRAIN, message, context)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    return _reply(MessageType.EVALUATE, message, context)


def _reply(kind: str, message: Message, context: Context) -> Message:
    try:
        return Message(_answer(kind, message.content, context), reply_to=message)
    except Exception as error:
        if is_simulated():
            raise
        # Flower would send the server the error's own words.
        cause = str(error) if isinstance(error, TrainerError) else cause_of(error)
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, cause), reply_to=message)


def _answer(kind: str, content: RecordDict, context: Context) -> RecordDict:
    trainer = _warm_trainer(context)
    if "farewell" not in content["config"]:
        return trainer.answer(kind, content) if trainer else answer(kind, content, context.node_config)
    if trainer:
        trainer.dismiss()
    return RecordDict()


def _warm_trainer(context: Context) -> WarmTrainer | None:
    """There is no trainer where this process does the work itself. A Ray worker lasts anyway."""
    if Path(sys.argv[0]).name != "flwr-clientapp" or not idle_seconds(context.node_config):
        return None
    gc.freeze()  # this process is about to end, and a last collection of all Flower's modules is wasted time
    try:
        return WarmTrainer(context.run_id, context.node_id, context.node_config, os.getppid())
    except OSError as error:
        log(WARNING, "Every message will import PyTorch again: %s", error)
        return None


mend_the_simulation()
