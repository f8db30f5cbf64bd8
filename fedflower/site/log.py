"""The site's record of its runs and of all that left it: one line of JSON for each event, which is only added to."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, RecordDict

LOG_FILE = "site-log.jsonl"
START, RUN, ANSWER, TRAFFIC, END = "start", "run", "answer", "traffic", "end"
REFUSAL, FAULT = "refusal", "fault"
DAMAGED = "damaged"
"""Stands for a line that cannot be read."""

Entry = dict[str, Any]


class SiteLog:
    def __init__(self, state_folder: Path) -> None:
        self.file = state_folder / LOG_FILE

    def add(self, event: str, run: str = "", **facts: Any) -> None:
        entry = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event, "run": run, **facts}
        with open(self.file, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
            end = stream.tell()
            is_torn = end > 0 and os.pread(stream.fileno(), 1, end - 1) != b"\n"  # by a full disk
            stream.write(b"\n" * is_torn + json.dumps(entry, default=_length).encode() + b"\n")
            if event == ANSWER:  # it must be on record before it leaves
                stream.flush()
                os.fsync(stream.fileno())

    def entries(self) -> Iterator[Entry]:
        with suppress(FileNotFoundError), self.file.open("rb") as lines:
            for line in lines:
                try:
                    entry = json.loads(line)
                    yield entry | {"time": datetime.fromisoformat(entry["time"])}
                except (ValueError, LookupError, TypeError):
                    yield {"event": DAMAGED, "run": ""}


def described(content: RecordDict) -> dict[str, Any]:
    """Each record of a reply: arrays by their shapes and size, and all else word for word."""
    arrays = {
        key: {
            "shapes": {name: list(array.shape) for name, array in record.items()},
            "bytes": sum(len(array.data) for array in record.values()),
        }
        for key, record in content.array_records.items()
    }
    values = {key: dict(record) for key, record in content.items() if not isinstance(record, ArrayRecord)}
    return {"arrays": arrays, "values": values}


def _length(content: bytes) -> str:
    return f"{len(content)} bytes"
