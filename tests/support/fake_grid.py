"""A Grid that calls a ClientApp in this process. For unit tests only."""

from itertools import count

from flwr.app import Context, Error, Message, RecordDict
from flwr.serverapp import Grid

FIRST_NODE = 100


class FakeGrid(Grid):
    """Like Flower's deployment grid, it iterates twice over what is pushed, and returns replies in any order.

    A client app that returns None never replies.
    """

    run = None

    def __init__(self, client_app, nodes, node_config=None):
        self.client_app = client_app
        self.node_configs = {
            FIRST_NODE + index: {"partition-id": index, **(node_config or {}).get(index, {})} for index in range(nodes)
        }
        self.replies = {}
        self.most_in_flight = 0
        self._ids = count()

    def get_node_ids(self):
        return list(reversed(self.node_configs))

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(next(self._ids))
        return [self._deliver(message) for message in messages]

    def pull_messages(self, message_ids):
        return [self.replies.pop(key) for key in reversed(list(message_ids)) if self.replies.get(key)]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))

    def _deliver(self, message):
        node = message.metadata.dst_node_id
        try:
            reply = self.client_app(message, Context(1, node, self.node_configs[node], RecordDict(), {}))
        except RuntimeError as error:
            reply = Message(Error(2, str(error)), reply_to=message)
        self.replies[message.metadata.message_id] = reply
        self.most_in_flight = max(self.most_in_flight, len(self.replies))
        return message.metadata.message_id

    def set_run(self, run):
        raise NotImplementedError

    def create_message(self, *args, **kwargs):
        raise NotImplementedError
