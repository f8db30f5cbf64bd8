"""The server's record of what a run has spent. It is written before a round's first message, and is no part of a
checkpoint, so a round that runs twice is paid for twice."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from fedflower.base.errors import InputError, RunError
from fedflower.config import Config
from fedflower.privacy.accounting import Release, calibrated, epsilon

SERVER = -1
"""Under `dp-level = client` it adds the noise, and is the only one that spends."""
LEDGER_FILE = "privacy.json"
_ALIKE = 1.1


class Account(NamedTuple):
    turn: Release
    paid: int = 0
    images: int = 0
    """The noised count that the turn follows. 0 for the server, and in a run that began with exact counts."""


_STORED = TypeAdapter(dict[int, Account])


class Ledger:
    """A spender's noise is chosen once, for `planned_turns`. `unnoised` opens its account, without the noise."""

    def __init__(
        self, config: Config, planned_turns: int, count_epsilon: float, unnoised: Callable[[int], Account | None]
    ) -> None:
        self.config, self.planned_turns, self._unnoised = config, planned_turns, unnoised
        self.count_epsilon = count_epsilon
        self.accounts: dict[int, Account] = {}
        self._calibrated: list[Release] = []

    def account_of(self, spender: int) -> Account | None:
        """A device that has yet to tell its size has no account."""
        if spender not in self.accounts and (opened := self._unnoised(spender)):
            self.accounts[spender] = opened._replace(turn=self._with_noise(opened.turn))
        return self.accounts.get(spender)

    def can_pay(self, spenders: Iterable[int]) -> bool:
        accounts = ((self.account_of(spender), more) for spender, more in Counter(spenders).items())
        return all(self._fits(*wanted) for wanted in {(each.turn, each.paid + more) for each, more in accounts if each})

    def pay(self, spenders: Iterable[int]) -> None:
        known = [spender for spender in spenders if self.account_of(spender)]
        if not self.can_pay(known):
            raise RunError(f"The next round would go past dp-epsilon = {self.config.dp_epsilon:g}.")
        for spender in known:
            self.raise_to(spender, self.accounts[spender].paid + 1)

    def raise_to(self, spender: int, paid: int) -> bool:
        """Returns whether that is more than the ledger knew."""
        if is_more := spender in self.accounts and paid > self.accounts[spender].paid:
            self.accounts[spender] = self.accounts[spender]._replace(paid=paid)
        return is_more

    def to_json(self) -> bytes:
        return json.dumps({who: each if each.images else each[:2] for who, each in self.accounts.items()}).encode()

    def _fits(self, turn: Release, count: int) -> bool:
        return self.count_epsilon + epsilon({turn: count}, self.config.dp_delta) <= self.config.dp_epsilon

    def _with_noise(self, turn: Release) -> Release:
        """Calibrating takes up to a second, so a client may take the noise of one that is a little smaller."""
        for other in self._calibrated:
            borrowed = turn._replace(noise_multiplier=other.noise_multiplier)
            is_alike = turn.sampling_rate <= other.sampling_rate <= _ALIKE * turn.sampling_rate and other.steps
            if is_alike and self._fits(borrowed, self.planned_turns):
                return borrowed
        budget = self.config.dp_epsilon - self.count_epsilon
        self._calibrated.append(calibrated(turn, self.planned_turns, budget, self.config.dp_delta))
        return self._calibrated[-1]


def largest_spending(accounts: Mapping[int, Account], count_epsilon: float, delta: float) -> dict[str, Any]:
    """The books of the spender that has spent most, as run.json has them."""
    spending = {(turn, paid): spender for spender, (turn, paid, _) in accounts.items()}
    counting = {"count_epsilon": count_epsilon} if count_epsilon else {}
    if not spending:
        return {"epsilon": count_epsilon, **counting}
    spent, turn, paid = max((epsilon({turn: paid}, delta), turn, paid) for turn, paid in spending)
    who = {} if spending[turn, paid] == SERVER else {"client": spending[turn, paid]}
    return {**turn._asdict(), "steps": turn.steps * paid, "epsilon": count_epsilon + spent, **counting, **who}


def read_ledger(folder: Path) -> dict[int, Account]:
    try:
        return _STORED.validate_json((folder / LEDGER_FILE).read_bytes())
    except (OSError, ValidationError):
        raise InputError(
            f"{folder / LEDGER_FILE} is missing or damaged, so what the run has spent is unknown. Restore it."
        ) from None
