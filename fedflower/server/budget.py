"""Keeps a private run within its budget."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedflower.experiment.inputs import Inputs
from fedflower.experiment.private_rounds import PrivateRounds
from fedflower.privacy.counts import noised_count
from fedflower.privacy.ledger import LEDGER_FILE, SERVER, read_ledger
from fedflower.privacy.statement import statement
from fedflower.protocol.messages import COUNT, NOISE, TURNS_PAID
from fedflower.runs.atomic import write_bytes
from fedflower.runs.folder import set_status
from fedflower.server.roster import Roster
from fedflower.strategies import RoundStrategy
from fedflower.strategies.private_fedavg import PrivateFedAvg


def dealt_rows(inputs: Inputs, roster: Roster) -> dict[int, np.ndarray]:
    """The rows of the clients that train on the server's images, or may yet."""
    return {client: rows for client, rows in enumerate(inputs.training_rows) if not roster.fingerprints.get(client)}


class Budget:
    def __init__(self, inputs: Inputs, roster: Roster, strategy: RoundStrategy, folder: Path, is_new: bool) -> None:
        self.config, self._inputs, self._roster, self._folder = inputs.config, inputs, roster, folder
        self._rounds = PrivateRounds(self.config, strategy, self._images_of, roster.count_epsilon)
        self._ledger, self._drawn = self._rounds.ledger, dict[int, int]()
        self.last_round: int | None = None
        """Once it is known that the budget allows no later one."""
        if is_new:
            self._write()  # a count costs budget too
        self._ledger.accounts = read_ledger(folder)
        if self.config.dp_level == "image":
            roster.hear_counts(self._ledger.accounts)
        if not self._ledger.accounts:
            self._rounds.calibrate()
            self._write()
        if isinstance(strategy, PrivateFedAvg) and (account := self._ledger.account_of(SERVER)):
            strategy.noise_multiplier = account.turn.noise_multiplier

    @property
    def why_it_ends(self) -> str:
        return f"Another round would go past dp-epsilon = {self.config.dp_epsilon:g}. To go on, raise that with --set."

    def allows(self, server_round: int) -> bool:
        is_due = server_round <= self.config.num_server_rounds
        return not is_due or self._ledger.can_pay(self._rounds.expected_in(server_round))

    def pay_for(self, server_round: int, clients: Sequence[int]) -> None:
        self._ledger.pay(self._rounds.spenders(clients))
        self._write()
        self.last_round = None if self.allows(server_round + 1) else server_round

    def hear_devices(self, metrics: Mapping[int, Mapping[str, float]]) -> None:
        """A device that got a message twice has paid more often than the server knew."""
        raised = [self._ledger.raise_to(client, int(each.get(TURNS_PAID, 0))) for client, each in metrics.items()]
        if any(raised):
            self._write()

    def instructions(self, client: int) -> dict[str, float]:
        """What a client needs for its private turn. One whose account is not open gets nothing."""
        account = self._ledger.accounts.get(client)
        return {NOISE: account.turn.noise_multiplier, COUNT: account.images} if account else {}

    def noise_multiplier_of(self, client: int) -> float:
        return self._ledger.accounts[client].turn.noise_multiplier

    def count_of(self, client: int) -> int:
        return self._ledger.accounts[client].images

    def summary(self) -> dict[str, Any]:
        ledger = self._ledger
        return statement(self.config, ledger.accounts, ledger.count_epsilon, dealt_rows(self._inputs, self._roster))

    def _write(self) -> None:
        """run.json follows at once, since a run that is killed can tell nothing afterwards."""
        write_bytes(self._folder / LEDGER_FILE, self._ledger.to_json())
        set_status(self._folder, "running", privacy=self.summary())

    def _images_of(self, client: int) -> int | None:
        roster = self._roster
        if not roster.simulation and client not in roster.hosts:
            return None
        if roster.fingerprints.get(client):
            return roster.counts.get(client)
        images = len(self._inputs.training_rows[client])
        if roster.count_epsilon and client not in self._drawn:
            self._drawn[client] = noised_count(images, roster.count_epsilon)
        return self._drawn.get(client, images)
