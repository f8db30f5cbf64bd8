"""Take replies from a Grid without ever waiting for one.

A deployment's Grid lists a reply as soon as its upload begins, and `pull_messages` then waits for the rest, holding up
every other reply. Flower has no public way around that, so SuperLinkInbox makes that Grid's calls one by one.
"""

import os
import tempfile
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, cast

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree, PullObjectRequest
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.serverapp import Grid
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

HeldReply = Callable[[], Message | Error]
"""A reply that is safely here. Calling it brings it into memory; an Error says why it cannot be had."""

BROKEN_UPLOAD = Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, "its upload broke off")
_LIST_AGAIN_SECONDS = 1.0
_BUSY_SECONDS = 300.0
_RECOVERED_SECONDS = 60.0  # more than Flower waits between two tries


class Inbox:
    """The inbox of a Grid whose replies arrive whole, as in a simulation."""

    is_remote = False

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._abandoned: set[str] = set()

    def pull(self, message_ids: Collection[str]) -> Iterator[tuple[str, HeldReply]]:
        """The replies to these messages that are complete, each with its message's id."""
        for reply in self.grid.pull_messages([*message_ids, *self._abandoned]):
            # Errors that the SuperLink makes carry its own node id, so only the message id tells whose they are.
            if (message_id := reply.metadata.reply_to_message_id) in self._abandoned:
                self._abandoned.remove(message_id)
            else:
                yield message_id, partial(lambda held: held, reply)

    def is_uploading(self, message_id: str) -> bool:
        return False

    def abandon(self, message_id: str) -> None:
        """Flower keeps a message and its late reply until someone pulls them, so later pulls do, and drop them."""
        self._abandoned.add(message_id)


class SuperLinkInbox(Inbox):
    """Moves each reply to a file as its pieces arrive, so that memory does not grow with the replies that wait."""

    is_remote = True

    def __init__(self, grid: Grid, spool_folder: Path | None = None) -> None:
        super().__init__(grid)
        self._spool_folder = spool_folder
        self._spool: Callable[[], _Spool | None] = lambda: None
        self._uploads: dict[str, _Upload] = {}
        invoker = cast(Any, grid)._retry_invoker
        if not isinstance(invoker.should_giveup, _Patience):
            invoker.should_giveup = _Patience(invoker.should_giveup)

    def pull(self, message_ids: Collection[str]) -> Iterator[tuple[str, HeldReply]]:
        untried, listed_at = set(message_ids), -float("inf")
        while untried:
            # Flower destroys a stored reply once its message expires or its node leaves. A listed one is safe.
            if time.monotonic() - listed_at > _LIST_AGAIN_SECONDS:
                self._list_replies(untried - self._uploads.keys())
                listed_at = time.monotonic()
            if (message_id := next((key for key in self._uploads if key in untried), None)) is None:
                return
            untried.remove(message_id)
            if reply := self._download(self._uploads[message_id]):
                self._delete(self._uploads.pop(message_id).root)
                yield message_id, reply

    def is_uploading(self, message_id: str) -> bool:
        return message_id in self._uploads

    def abandon(self, message_id: str) -> None:
        """Deleting the objects also frees the device: its transfer fails, and it never gets a message still queued."""
        if upload := self._uploads.pop(message_id, None):
            self._delete(upload.root)
        else:
            self._delete(message_id)
            super().abandon(message_id)

    @property
    def _runtime(self) -> Any:
        return cast(Any, self.grid)._runtime_client

    @property
    def _caller(self) -> dict[str, Any]:
        return {"node": cast(Any, self.grid).node, "run_id": self.grid.run.run_id}

    def _list_replies(self, message_ids: set[str]) -> None:
        if not (asked := message_ids | self._abandoned):
            return
        listed = self._runtime.PullMessages(PullAppMessagesRequest(message_ids=asked))
        for header, tree in zip(listed.messages_list, listed.message_object_trees, strict=True):
            message_id = header.metadata.reply_to_message_id
            if message_id not in message_ids:
                self._abandoned.discard(message_id)
                self._delete(tree.object_id)
                continue
            if header.HasField("error"):
                self._delete(message_id)  # the device may never have fetched it
            spool = self._spool() or _Spool(self._spool_folder)
            self._spool = weakref.ref(spool)  # the file goes with the last reply that needs it
            self._uploads[message_id] = _Upload(tree, spool)

    def _download(self, upload: "_Upload") -> HeldReply | None:
        """Fetch what has arrived. None while more is to come."""
        while upload.missing:
            piece = self._runtime.PullObject(PullObjectRequest(object_id=upload.missing[-1], **self._caller))
            if not piece.object_found:
                return lambda: BROKEN_UPLOAD
            if not piece.object_available:
                return None
            upload.places[upload.missing.pop()] = upload.spool.append(piece.object_content)
        return upload.unpack

    def _delete(self, object_id: str) -> None:
        request = ConfirmMessageReceivedRequest(message_object_id=object_id, **self._caller)
        self._runtime.ConfirmMessageReceived(request)


def open_inbox(grid: Grid, spool_folder: Path | None = None) -> Inbox:
    # Importing HttpGrid for an isinstance would cost every worker the SuperLink's database libraries.
    return SuperLinkInbox(grid, spool_folder) if hasattr(type(grid), "_runtime_client") else Inbox(grid)


class _Patience:
    """Says when a Grid gives up a call. Flower would at the first error 500, which a busy database causes."""

    def __init__(self, otherwise: Callable[[Exception], bool]) -> None:
        self._otherwise = otherwise
        self._first = self._latest = -float("inf")

    def __call__(self, error: Exception) -> bool:
        if getattr(getattr(error, "response", None), "status_code", None) != HTTPStatus.INTERNAL_SERVER_ERROR:
            return self._otherwise(error)
        now = time.monotonic()
        if now - self._latest > _RECOVERED_SECONDS:
            self._first = now
        self._latest = now
        return now - self._first > _BUSY_SECONDS


class _Spool:
    """A file without a name, so that not even a killed server leaves it behind."""

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, content: bytes) -> tuple[int, int]:
        offset = self._file.tell()
        self._file.write(content)
        self._file.flush()
        return len(content), offset

    def read(self, size: int, offset: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)


class _Upload:
    def __init__(self, tree: ObjectTree, spool: _Spool) -> None:
        self.root, self.spool = tree.object_id, spool
        self.missing = list(reversed(dict.fromkeys(branch.object_id for branch in iterate_object_tree(tree))))
        self.places: dict[str, tuple[int, int]] = {}

    def unpack(self) -> Message | Error:
        contents = {object_id: self.spool.read(*place) for object_id, place in self.places.items()}
        try:
            reply = inflate_object_from_contents(self.root, contents)
        except MemoryError:
            raise
        except Exception as error:  # the bytes are a device's, and must cost no more than its own turn
            return Error(ErrorCode.UNKNOWN, f"unreadable reply: {error}")
        return reply if isinstance(reply, Message) else Error(ErrorCode.UNKNOWN, "unreadable reply: not a message")
