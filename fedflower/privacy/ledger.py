"""The server's record of what a run has spent. It is written before a round's first message, and is no part of a
checkpoint, so a round that runs twice is paid for twice."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fedflower.base.errors import InputError, RunError
from fedflower.config import Config
from fedflower.privacy.accounting import Turn, calibrated, epsilon
from fedflower.runs.atomic import write_bytes

SERVER = -1
"""Under `dp-level = client` it adds the noise, and is the only one that spends."""
LEDGER_FILE = "privacy.json"
_ALIKE = 1.1
_STORED = TypeAdapter(dict[int, tuple[Turn, int]])


class Ledger:
    """A spender's noise is chosen once, for `planned_turns`. `unnoised` gives its turn without the noise."""

    def __init__(self, config: Config, planned_turns: int, unnoised: Callable[[int], Turn | None]) -> None:
        self.config, self.planned_turns, self._unnoised = config, planned_turns, unnoised
        self.paid = Counter[int]()
        self._turns: dict[int, Turn] = {}
        self._calibrated: list[Turn] = []

    def turn_of(self, spender: int) -> Turn | None:
        """None for a device that has yet to tell its size."""
        if spender not in self._turns and (turn := self._unnoised(spender)):
            self._turns[spender] = self._with_noise(turn)
        return self._turns.get(spender)

    def can_pay(self, spenders: Iterable[int]) -> bool:
        wanted = {(self.turn_of(spender), self.paid[spender] + more) for spender, more in Counter(spenders).items()}
        return all(self._epsilon(turn, count) <= self.config.dp_epsilon for turn, count in wanted if turn)

    def pay(self, spenders: Iterable[int]) -> None:
        known = [spender for spender in spenders if self.turn_of(spender)]
        if not self.can_pay(known):
            raise RunError(f"The next round would go past dp-epsilon = {self.config.dp_epsilon:g}.")
        self.paid.update(known)

    def summary(self, paid: Counter[int] | None = None) -> dict[str, Any]:
        """Of the spender that has spent most, as run.json has it."""
        spending = {(turn, (self.paid if paid is None else paid)[s]): s for s, turn in self._turns.items()}
        if not spending:
            return {"epsilon": 0.0}
        turn, count = max(spending, key=lambda each: self._epsilon(*each))
        who = {} if spending[turn, count] == SERVER else {"client": spending[turn, count]}
        return {**turn._asdict(), "steps": turn.steps * count, "epsilon": self._epsilon(turn, count), **who}

    def write(self, folder: Path) -> None:
        write_bytes(
            folder / LEDGER_FILE, _STORED.dump_json({s: (turn, self.paid[s]) for s, turn in self._turns.items()})
        )

    def load(self, folder: Path) -> None:
        stored = read_ledger(folder)
        self._turns = {spender: turn for spender, (turn, _) in stored.items()}
        self.paid = Counter({spender: count for spender, (_, count) in stored.items()})

    def _epsilon(self, turn: Turn, count: int) -> float:
        return epsilon({turn: count}, self.config.dp_delta)

    def _with_noise(self, turn: Turn) -> Turn:
        """Calibrating takes up to a second, so a client may take the noise of one that is a little smaller."""
        for other in self._calibrated:
            borrowed = turn._replace(noise_multiplier=other.noise_multiplier)
            is_alike = turn.sampling_rate <= other.sampling_rate <= _ALIKE * turn.sampling_rate and other.steps
            if is_alike and self._epsilon(borrowed, self.planned_turns) <= self.config.dp_epsilon:
                return borrowed
        self._calibrated.append(calibrated(turn, self.planned_turns, self.config.dp_epsilon, self.config.dp_delta))
        return self._calibrated[-1]


def read_ledger(folder: Path) -> dict[int, tuple[Turn, int]]:
    """Each spender's turn, and how often it was paid for."""
    try:
        return _STORED.validate_json((folder / LEDGER_FILE).read_bytes())
    except (OSError, ValidationError):
        raise InputError(
            f"{folder / LEDGER_FILE} is missing or damaged, so what the run has spent is unknown. Restore it."
        ) from None
