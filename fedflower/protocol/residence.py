"""What the server and a worker that keeps its clients' models tell each other."""

from typing import Literal, Self

from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict

RESIDENT, TOTALS = "resident", "totals"
"""The records of an order or its answer, and of a round's sum and samples."""


class _Record(BaseModel):
    @classmethod
    def read(cls, content: RecordDict) -> Self:
        return cls.model_validate_json(str(content[RESIDENT]["json"]))

    def record(self) -> ConfigRecord:
        return ConfigRecord({"json": self.model_dump_json(exclude_defaults=True)})


class Order(_Record):
    """The steps are: tell your room, read your clients' models, show some to the others, train, and write them."""

    step: Literal["measure", "move in", "show", "train", "write"]
    home: int
    """Which of the workers this is for."""
    borders: list[int]
    """Worker k has the clients from `borders[k]` up to `borders[k + 1]`."""
    last_round: int = 0
    """The last in which this worker has trained since it moved in."""
    first_model_only: bool = False
    """All clients have the store's one model."""
    device_share: float = 1.0
    cohort_size: int = 1
    shown: list[int] = []
    places: list[str] = []
    """Where each worker shows its models."""
    counters: dict[int, list[int]] = {}
    """By client. Such integers are few, so the server keeps them."""

    @property
    def homes(self) -> list[range]:
        return list(map(range, self.borders, self.borders[1:]))


class Answer(_Record):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    home: int = 0
    is_lost: bool = False
    """The worker lacks models that it needs, since it or another has been restarted."""
    room: int = 0
    """In bytes."""
    place: str = ""
    counted: list[int] = []
    """The clients whose models are in its sum."""
    spread: float = 0.0
    """The sum of their squared distances from their own mean."""
