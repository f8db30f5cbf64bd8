"""A device's lasting process. It is a SuperNode to the SuperLink, but opens no port and starts no app of a run's."""

import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Message, RecordDict, UserConfig
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, no_object_id_recompute
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree, push_objects
from flwr.supercore.run import Run, RunNotRunningException
from flwr.supernode.fleet_http_connection import http_request_response

import fedflower
from fedflower.base.errors import InputError, RunError
from fedflower.client.approved_code import load_only
from fedflower.client.causes import log
from fedflower.client.membership import AUTHORITY, DEVICE_KEY
from fedflower.data.cache import cache_folder
from fedflower.site.keeper import Keeper
from fedflower.site.log import START, TRAFFIC
from fedflower.site.meter import Meter

_SHORTEST_WAIT, _LONGEST_WAIT = 0.25, 3  # seconds between polls; Flower's SuperNode always waits 3
_IDLE_ENTRY_SECONDS = 3600


class _Link(NamedTuple):
    """What Flower's connection yields."""

    node_id: int
    receive: Callable[[], tuple[Message, ObjectTree] | None]
    send: Callable[[Message, ObjectTree, float], tuple[set[str], str]]
    get_run: Callable[[int], Run]
    get_fab: Callable[[str, int], Any]
    pull_object: Callable[[int, str], bytes]
    push_object: Callable[[int, str, str, bytes], None]
    confirm: Callable[[int, str], None]


def serve(superlink: str, certificate: Path, key_file: Path, node_config: UserConfig, policy_file: Path) -> None:
    """Returns when it is interrupted."""
    key, meter = _read_key(key_file), Meter()
    node_config = node_config | {DEVICE_KEY: str(key_file.resolve()), AUTHORITY: str(certificate.resolve())}
    load_only({}, policy_file.parent)  # this process only checks
    connection = http_request_response(superlink, False, certificate.read_bytes(), (key, key.public_key()))
    try:
        with connection as calls:
            link = _Link(*calls)
            keeper = Keeper(
                node_config, policy_file, link.get_run, lambda run: link.get_fab(run.fab_hash, run.run_id).content
            )
            facts = {"version": fedflower.__version__, "server": superlink, "cache": str(cache_folder())}
            keeper.log.add(START, **facts, node_config=node_config)
            log(f"SuperNode ID: {link.node_id}. Its log is {keeper.log.file}.")
            try:
                _answer_for_ever(link, keeper, meter)
            finally:
                keeper.stop()
                _log_traffic(keeper, meter, "")
    except KeyboardInterrupt:
        return
    raise RunError("The device has stopped, for the reason above.")  # Flower logs an exception, and swallows it


def _answer_for_ever(link: _Link, keeper: Keeper, meter: Meter) -> None:
    latest_run, answered_at, logged_at = None, 0.0, time.monotonic()
    while True:
        arrived = None
        with suppress(RunNotRunningException):
            arrived = link.receive()
        is_new = arrived and arrived[0].metadata.run_id != latest_run
        if is_new or time.monotonic() - logged_at > _IDLE_ENTRY_SECONDS:
            _log_traffic(keeper, meter, "")
            logged_at = time.monotonic()
        if not arrived:
            # The next message often follows an answer closely, and each poll costs the server time.
            time.sleep(min(max((time.monotonic() - answered_at) / 2, _SHORTEST_WAIT), _LONGEST_WAIT))
            continue
        try:
            _answer(link, keeper, *arrived)
        except RunNotRunningException:
            log(f"Run {keeper.run_id} has ended before its message was answered.")
        except Exception:  # the server misses one reply, and the device serves the next message
            traceback.print_exc()
        _log_traffic(keeper, meter, keeper.run_id)
        latest_run = arrived[0].metadata.run_id
        answered_at = logged_at = time.monotonic()


def _answer(link: _Link, keeper: Keeper, message: Message, tree: ObjectTree) -> None:
    run, began = message.metadata.run_id, time.monotonic()

    def fetch() -> RecordDict:
        pull, confirm = partial(link.pull_object, run), partial(link.confirm, run)
        return pull_and_inflate_object_from_tree(tree, pull, confirm, return_type=Message).content

    reply = Message(keeper.answer(run, message.metadata.message_type, fetch), reply_to=message)
    reply.metadata.__dict__["_message_id"] = reply.object_id
    with no_object_id_recompute():
        wanted, session = link.send(reply, get_object_tree(reply), time.monotonic() - began)
        push = partial(link.push_object, run, session)
        push_objects(get_all_nested_objects(reply), push, object_ids_to_push=wanted)


def _log_traffic(keeper: Keeper, meter: Meter, run_id: str) -> None:
    sent, received = meter.take()
    keeper.log.add(TRAFFIC, run_id, sent=sent, received=received)


def _read_key(file: Path) -> EllipticCurvePrivateKey:
    with suppress(ValueError, TypeError):
        if isinstance(key := load_ssh_private_key(file.read_bytes(), None), EllipticCurvePrivateKey):
            return key
    raise InputError(f"{file} is not a device's key. Copy it again from the fleet's folder.")
