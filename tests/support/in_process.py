"""Whole runs in this process: the real server and the real ClientApp, with neither Ray nor Flower started."""

import io
import sys
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import torch
from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from fedflower import client_app
from fedflower.base.errors import InputError, RunError
from fedflower.client import answers
from fedflower.launch.progress import RunOutcome
from fedflower.protocol.events import FolderChosen, emitting_json, read_event
from fedflower.runs.reader import load_run
from fedflower.server.run import run_on_grid

FIRST_NODE = 100


class InProcessGrid(Grid):
    """Simulated nodes that share `workers` workers, or real devices, of which `devices` has each one's node config.

    Every message and reply is copied through Flower's protobuf, and replies come back in reverse.
    `intercept(message, answer)` may watch, change or fail a message, where `answer(message)` gives the real reply.
    With `gpus`, Ray seems to have given the workers that many, which suits `pretend_gpu`.
    """

    run = None

    def __init__(self, nodes=3, workers=2, devices=None, intercept=None, gpus=0):
        self.workers, self.gpus = None if devices else workers, gpus
        configs = devices or [{"num-partitions": nodes, "worker": index % workers} for index in range(nodes)]
        self.node_configs = {FIRST_NODE + index: {"partition-id": index, **own} for index, own in enumerate(configs)}
        self._intercept = intercept or (lambda message, answer: answer(message))
        self._replies, self._ids = {}, count()

    def get_node_ids(self):
        return list(reversed(self.node_configs))

    def push_messages(self, messages):
        return [self._deliver(message) for message in messages]

    def pull_messages(self, message_ids):
        return [self._replies.pop(key) for key in reversed(list(message_ids)) if self._replies.get(key)]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))

    def set_run(self, run):
        raise NotImplementedError

    def create_message(self, *args, **kwargs):
        raise NotImplementedError

    def _deliver(self, message):
        message.metadata.__dict__["_message_id"] = key = str(next(self._ids))
        try:
            self._replies[key] = self._intercept(_copied(message), self._answer)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            self._replies[key] = Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
        return key

    def _answer(self, message):
        node = message.metadata.dst_node_id
        with _as_another_process(self.workers, self.gpus):
            return _copied(client_app.app(message, Context(1, node, self.node_configs[node], RecordDict(), {})))


def run(folder, settings, **grid):
    """A new run in `folder`, as a Run. Raises what the server raises. `grid` goes to InProcessGrid."""
    serve({"output-dir": str(folder), **settings}, InProcessGrid(**grid))
    return load_run(folder)


def resume(folder, rounds=0, settings=None, **grid):
    serve({"resume": str(folder), "resume-rounds": rounds, **(settings or {})}, InProcessGrid(**grid))
    return load_run(folder)


def run_all(folder, runs, **grid):
    """Like `SharedFlower.run_all`: an outcome for each name, which holds a run's error."""
    folder.mkdir(exist_ok=True)
    return {name: _attempt({"output-dir": str(folder / str(name)), **runs[name]}, grid) for name in runs}


def serve(settings, grid):
    """Returns the run's summary. Its notes go to the standard output."""
    threads = torch.get_num_threads()
    # Each run finds new workers, each with a client of its own.
    clients = patch.object(answers, "_client_with", cache(answers._client_with.__wrapped__))
    try:
        with clients, patch.multiple(TaskIdentity, _task_id=1, _run_id=1, _node_id=1):
            return run_on_grid(grid, settings)
    finally:
        torch.set_num_threads(threads)


def _attempt(settings, grid):
    outcome = RunOutcome(ended=True)
    with redirect_stdout(io.StringIO()) as output, emitting_json(True):
        try:
            outcome.summary = serve(settings, InProcessGrid(**grid))
        except (InputError, RunError) as error:
            outcome.errors = str(error).splitlines()
    for line in output.getvalue().splitlines(keepends=True):
        if isinstance(event := read_event(line), FolderChosen):
            outcome.folder = event.folder
        sys.stdout.write(event.prose() if event else line)
    return outcome


def _copied(message):
    if not message.has_error():
        message = Message(recorddict_from_proto(recorddict_to_proto(message.content)), metadata=message.metadata)
    return message


@contextmanager
def _as_another_process(workers, gpus=0):
    """The node's seeds and threads leave the server's alone. With `workers`, Ray seems to run that many."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if workers:
            stack.enter_context(
                patch.multiple(
                    "ray",
                    is_initialized=lambda: True,
                    nodes=lambda: [{"Alive": True, "Resources": {"CPU": workers, "GPU": gpus}}],
                    get_runtime_context=lambda: SimpleNamespace(get_assigned_resources=lambda: {"CPU": 1}),
                    get_gpu_ids=lambda: [0] if gpus else [],
                )
            )
        yield
