"""Flower's real link state, request handlers and deployment Grid in this process, on a clock that a test moves.

Only the network is left out. The devices are the test's own: it makes their calls through `Link`.
"""

import datetime
import threading
import time
from functools import partial
from types import SimpleNamespace

from flwr.common.constant import NOOP_FLWR_AID
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore import date
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import HttpGrid
from flwr.superlink.servicer.runtime import runtime_handlers

from fedflower.strategies.transport import inbox, watch, windowed_grid

HEARTBEAT_SECONDS = 30
_HANDLERS = {
    "GetNodes": runtime_handlers.get_nodes,
    "PushMessages": runtime_handlers.push_messages,
    "PushObject": runtime_handlers.push_object,
    "PullMessages": runtime_handlers.pull_messages,
    "PullObject": runtime_handlers.pull_object,
    "ConfirmMessageReceived": runtime_handlers.confirm_message_received,
}


def new_link_state(database=FLWR_IN_MEMORY_DB_NAME):
    return LinkStateFactory(str(database), NoOpFederationManager(), ObjectStoreFactory(str(database))).state()


class Link:
    """`before_poll` runs whenever the server asks for replies. That is where a test lets time pass."""

    def __init__(self, monkeypatch, nodes, database=FLWR_IN_MEMORY_DB_NAME):
        self.now = time.time()
        self.before_poll = lambda: None
        self.lock = threading.RLock()
        self._take_over_the_clock(monkeypatch)
        self.state = new_link_state(database)
        self.run_id = self.state.create_run(
            "a/b", "1", "hash", {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        for name, value in {"_task_id": 1, "_run_id": self.run_id, "_node_id": 1}.items():
            monkeypatch.setattr(TaskIdentity, name, value)
        keys = (f"key {index}".encode() for index in range(nodes))
        self.nodes = sorted(self.state.create_node(NOOP_FLWR_AID, "", key, HEARTBEAT_SECONDS) for key in keys)
        self.alive = set()
        for node in self.nodes:
            self.log_in(node)
        self.grid = HttpGrid(token="unused")
        self.grid.set_run(self.state.get_run_info(run_ids=[self.run_id])[0])
        self.grid._client = SimpleNamespace(**{name: partial(self._call, name) for name in _HANDLERS})

    def pass_time(self, seconds):
        with self.lock:
            for _ in range(seconds // 10):
                self.now += 10
                for node in self.alive:
                    self.state.acknowledge_node_heartbeat(node, HEARTBEAT_SECONDS)

    def log_in(self, node):
        self.now += 0.001
        self.state.deactivate_node(node)
        assert self.state.activate_node(node, HEARTBEAT_SECONDS)
        self.alive.add(node)

    def fetch(self, node):
        """The node's next message, without its content."""
        for message in self.state.get_message_ins(node, limit=None):
            if message.metadata.message_id in self.state.object_store:
                self.state.object_store.delete(message.metadata.message_id)
                return message
        return None

    def begin_upload(self, reply):
        """Announces the reply and sends its first piece. Returns the function that sends the rest."""
        reply.metadata.__dict__["_message_id"] = reply.object_id
        objects, session = get_all_nested_objects(reply), self.state.start_session(self.run_id)
        _, missing = self.state.store_message_and_object_tree(reply, get_object_tree(reply), session)

        def send(object_ids):
            return all(self.state.store_object(self.run_id, session, key, objects[key].deflate()) for key in object_ids)

        send(missing[:-1][:1])
        return partial(send, missing[len(missing[:-1][:1]) :])

    def _call(self, name, request):
        with self.lock:
            if name == "PullMessages":
                self.before_poll()
            return _HANDLERS[name](request, self.state, SimpleNamespace(run_id=self.run_id))

    def _take_over_the_clock(self, monkeypatch):
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now)
        for module in (watch, inbox, windowed_grid):
            monkeypatch.setattr(module, "time", clock)
        moment = SimpleNamespace(now=lambda tz: datetime.datetime.fromtimestamp(self.now, tz))
        monkeypatch.setattr(date, "datetime", SimpleNamespace(datetime=moment, UTC=datetime.UTC))
        monkeypatch.setattr(windowed_grid, "_SUPERLINK_POLL_SECONDS", 0)
