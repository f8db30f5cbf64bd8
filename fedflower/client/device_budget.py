"""A device's own record of what it has released. It does not rely on the server's."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock
from pydantic import BaseModel, TypeAdapter, ValidationError, model_validator

from fedflower.base import owner_only
from fedflower.base.errors import InputError
from fedflower.client.causes import TellableError
from fedflower.client.state import make_state_folder
from fedflower.config import Config
from fedflower.privacy.accounting import Release, epsilon
from fedflower.privacy.counts import noised_count
from fedflower.runs.atomic import write_json

NODE_KEYS = ("dp-epsilon", "dp-delta")


class _Entry(BaseModel):
    """What one client has released in one run."""

    turns: list[tuple[Release, int]] = []
    count: int = 0
    count_epsilon: float = 0.0

    @model_validator(mode="before")
    @classmethod
    def _turns_alone(cls, stored: Any) -> Any:
        return {"turns": stored} if isinstance(stored, list) else stored


_BOOKS = TypeAdapter(dict[str, _Entry])


@dataclass(frozen=True)
class DeviceBudget:
    file: Path
    epsilon: float | None
    """Over all runs. None where the device's operator has set no limit."""
    delta: float

    @classmethod
    def of(cls, node_config: Mapping[str, Any], folder: Path) -> Self:
        given = {key: node_config[key] for key in NODE_KEYS if key in node_config}
        if given and "dp-epsilon" not in given:
            raise TellableError("Its --node-config has dp-delta, and needs dp-epsilon beside it.")
        try:
            limits = Config.parse({"dp-level": "image", **given})
        except InputError as error:
            raise TellableError(f"In its --node-config, {error}") from None
        return cls(folder / "privacy-spent.json", limits.dp_epsilon if given else None, limits.dp_delta)

    def check_run(self, config: Config) -> None:
        if self.epsilon is not None and config.dp_level != "image":
            raise TellableError(
                f"It has its own dp-epsilon = {self.epsilon:g}, so it takes part only with dp-level = image."
            )

    def count(self, run_id: str, client: int, images: int, count_epsilon: float) -> int:
        """The noised count of a run, which is drawn and paid for once. 0 where the device cannot afford it."""
        with self._books() as books:
            entry = books.setdefault(f"{run_id}/{client}", _Entry())
            if not entry.count:
                entry.count, entry.count_epsilon = noised_count(images, count_epsilon), count_epsilon
                if self._is_overdrawn(books):
                    return 0
                self._write(books)
            return entry.count

    def pay(self, config: Config, run_id: str, client: int, turn: Release) -> int:
        """Records a turn before it is taken, or refuses it. Returns how many this run has now had."""
        with self._books() as books:
            entry = books.setdefault(run_id if run_id in books else f"{run_id}/{client}", _Entry())
            turns = Counter(dict(entry.turns)) + Counter([turn])
            entry.turns = list(turns.items())
            if _spent([entry], config.dp_delta) > config.dp_epsilon:
                raise TellableError(f"another turn would take it past the run's dp-epsilon = {config.dp_epsilon:g}")
            if self._is_overdrawn(books):
                raise self.refusal()
            self._write(books)
        return turns.total()

    def spent(self) -> float:
        """Over all runs. It writes nothing, so that root can ask without leaving a file of its own."""
        return _spent(self._read().values(), self.delta)

    def refusal(self) -> TellableError:
        return TellableError(f"another turn would take it past its own dp-epsilon = {self.epsilon:g} for all runs")

    def _is_overdrawn(self, books: dict[str, _Entry]) -> bool:
        return self.epsilon is not None and _spent(books.values(), self.delta) > self.epsilon

    @contextmanager
    def _books(self) -> Iterator[dict[str, _Entry]]:
        make_state_folder(self.file.parent)
        with FileLock(self.file.with_suffix(".lock"), mode=0o600):
            yield self._read()

    def _read(self) -> dict[str, _Entry]:
        try:
            return _BOOKS.validate_json(self.file.read_bytes()) if self.file.exists() else {}
        except ValidationError:
            raise TellableError("its privacy-spent.json is damaged, so it cannot tell what it has spent") from None

    def _write(self, books: dict[str, _Entry]) -> None:
        write_json(self.file, {run: each.model_dump() if each.count else each.turns for run, each in books.items()})
        owner_only.close(self.file)


def _spent(entries: Collection[_Entry], delta: float) -> float:
    turns = sum((Counter(dict(entry.turns)) for entry in entries), Counter[Release]())
    return sum(entry.count_epsilon for entry in entries) + epsilon(turns, delta)
