"""A message's records of one kind.

Flower's `config_records` and its two siblings copy all of them on each access. A message has records for each of its
clients, so that would make a round's time grow with their square.
"""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

Record = TypeVar("Record", ArrayRecord, ConfigRecord, MetricRecord)


class _Records(Mapping[str, Record], Generic[Record]):
    def __init__(self, content: RecordDict, kind: type[Record]) -> None:
        self._content = content
        self._kind: type[Record] = kind

    def __getitem__(self, key: str) -> Record:
        if not isinstance(record := self._content[key], self._kind):
            raise KeyError(key)
        return record

    def __iter__(self) -> Iterator[str]:
        return (key for key, record in self._content.items() if isinstance(record, self._kind))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def arrays_in(content: RecordDict) -> Mapping[str, ArrayRecord]:
    return _Records(content, ArrayRecord)


def configs_in(content: RecordDict) -> Mapping[str, ConfigRecord]:
    return _Records(content, ConfigRecord)


def metrics_in(content: RecordDict) -> Mapping[str, MetricRecord]:
    return _Records(content, MetricRecord)
