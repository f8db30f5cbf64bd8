"""A device's own record of what it has released. It does not rely on the server's."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.privacy.accounting import Turn, epsilon
from fedflower.runs.atomic import write_bytes

NODE_KEYS = ("dp-epsilon", "dp-delta")
_TURNS_BY_RUN = TypeAdapter(dict[str, list[tuple[Turn, int]]])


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
            raise InputError("Its --node-config has dp-delta, and needs dp-epsilon beside it.")
        try:
            limits = Config.parse({"dp-level": "image", **given})
        except InputError as error:
            raise InputError(f"In its --node-config, {error}") from None
        return cls(folder / "privacy-spent.json", limits.dp_epsilon if given else None, limits.dp_delta)

    def check_run(self, config: Config) -> None:
        if self.epsilon is not None and config.dp_level != "image":
            raise InputError(
                f"Its --node-config sets dp-epsilon = {self.epsilon:g}, so it takes part only with dp-level = image."
            )

    def pay(self, config: Config, run_id: str, turn: Turn) -> int:
        """Records a turn before it is taken, or refuses it. Returns how many this run has now had."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.file.with_suffix(".lock")):
            by_run = self._read()
            by_run.setdefault(run_id, Counter())[turn] += 1
            if epsilon(by_run[run_id], config.dp_delta) > config.dp_epsilon:
                raise InputError(f"another turn would take it past the run's dp-epsilon = {config.dp_epsilon:g}")
            if self.epsilon is not None and epsilon(sum(by_run.values(), Counter()), self.delta) > self.epsilon:
                raise InputError(f"another turn would take it past its own dp-epsilon = {self.epsilon:g} for all runs")
            write_bytes(self.file, _TURNS_BY_RUN.dump_json({run: list(turns.items()) for run, turns in by_run.items()}))
        return by_run[run_id].total()

    def _read(self) -> dict[str, Counter[Turn]]:
        try:
            stored = _TURNS_BY_RUN.validate_json(self.file.read_bytes()) if self.file.exists() else {}
        except ValidationError:
            raise InputError("its privacy-spent.json is damaged, so it cannot tell what it has spent") from None
        return {run: Counter(dict(turns)) for run, turns in stored.items()}
