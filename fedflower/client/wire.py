"""What passes between a device's ClientApp and its trainer: a JSON header, then each record as Flower's protobuf."""

import json
import socket
import struct
from typing import Any

from flwr.app import RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as ProtoRecordDict

_LENGTH = struct.Struct("<Q")


def send(connection: socket.socket, header: dict[str, Any], content: RecordDict | None = None) -> None:
    records = dict(content or {})
    _send_frame(connection, json.dumps({**header, "records": len(records)}).encode())
    for key, record in records.items():  # one at a time, since each is copied twice
        _send_frame(connection, recorddict_to_proto(RecordDict({key: record})).SerializeToString())


def receive(connection: socket.socket) -> tuple[dict[str, Any], RecordDict]:
    header, content = json.loads(_receive_frame(connection)), RecordDict()
    for _ in range(header.pop("records")):
        content.update(recorddict_from_proto(ProtoRecordDict.FromString(_receive_frame(connection))))
    return header, content


def _send_frame(connection: socket.socket, frame: bytes) -> None:
    connection.sendall(_LENGTH.pack(len(frame)))
    connection.sendall(frame)


def _receive_frame(connection: socket.socket) -> bytes:
    return _receive_exactly(connection, _LENGTH.unpack(_receive_exactly(connection, _LENGTH.size))[0])


def _receive_exactly(connection: socket.socket, size: int) -> bytes:
    missing = buffer = memoryview(bytearray(size))
    while missing:
        if not (count := connection.recv_into(missing)):
            raise ConnectionError("the other side has closed the connection")
        missing = missing[count:]
    return bytes(buffer)
