"""Flower's simulation looks for new messages ten times a second. This wakes it as soon as there is one."""

import threading
from typing import Any


class _StopOrMessage:
    """Stands in for the event on which Flower's dispatcher sleeps."""

    def __init__(self, stop: threading.Event, pushed: threading.Event) -> None:
        self.is_set, self._pushed = stop.is_set, pushed

    def wait(self, seconds: float) -> None:
        self._pushed.wait(seconds)
        self._pushed.clear()


def dispatch_without_delay() -> None:
    from flwr.server.superlink.fleet.vce import vce_api
    from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState

    pushed, store, dispatch = threading.Event(), InMemoryLinkState.store_message_ins, vce_api.add_messages_to_queue

    def store_and_wake(*arguments: Any, **options: Any) -> Any:
        try:
            return store(*arguments, **options)
        finally:
            pushed.set()

    def dispatch_when_woken(state: Any, queue: Any, nodes: Any, stop: threading.Event) -> None:
        waker: Any = _StopOrMessage(stop, pushed)
        dispatch(state, queue, nodes, waker)

    setattr(InMemoryLinkState, "store_message_ins", store_and_wake)  # noqa: B010 (mypy refuses the assignment)
    vars(vce_api)["add_messages_to_queue"] = dispatch_when_woken
