"""Keeps a private run within its budget."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedflower.experiment.inputs import Inputs
from fedflower.experiment.private_rounds import PrivateRounds
from fedflower.privacy.ledger import SERVER
from fedflower.protocol.messages import TURNS_PAID
from fedflower.server.roster import Roster
from fedflower.strategies import RoundStrategy
from fedflower.strategies.private_fedavg import PrivateFedAvg


class Budget:
    def __init__(self, inputs: Inputs, roster: Roster, strategy: RoundStrategy, folder: Path, is_new: bool) -> None:
        self.config, self._inputs, self._roster, self._folder = inputs.config, inputs, roster, folder
        self._rounds = PrivateRounds(self.config, strategy, self._images_of)
        self._ledger = self._rounds.ledger
        self.last_round: int | None = None
        """Once it is known that the budget allows no later one."""
        if is_new:
            self._rounds.calibrate()
            self._ledger.write(folder)
        else:
            self._ledger.load(folder)
        if isinstance(strategy, PrivateFedAvg):
            strategy.noise_multiplier = self.noise_of(SERVER)

    @property
    def why_it_ends(self) -> str:
        return f"Another round would go past dp-epsilon = {self.config.dp_epsilon:g}. To go on, raise that with --set."

    def allows(self, server_round: int) -> bool:
        is_due = server_round <= self.config.num_server_rounds
        return not is_due or self._ledger.can_pay(self._rounds.expected_in(server_round))

    def pay_for(self, server_round: int, clients: Sequence[int]) -> None:
        self._ledger.pay(self._rounds.spenders(clients))
        self._ledger.write(self._folder)
        self.last_round = None if self.allows(server_round + 1) else server_round

    def hear_devices(self, metrics: Mapping[int, Mapping[str, float]]) -> None:
        """A device that got a message twice has paid more often than the server knew."""
        told = Counter({client: int(each.get(TURNS_PAID, 0)) for client, each in metrics.items()})
        if told - self._ledger.paid:
            self._ledger.paid |= told
            self._ledger.write(self._folder)

    def noise_of(self, spender: int) -> float:
        turn = self._ledger.turn_of(spender)
        return turn.noise_multiplier if turn else 0.0

    def summary(self) -> dict[str, Any]:
        config, rows = self.config, self._inputs.training_rows
        dealt = [held for client, held in enumerate(rows) if not self._roster.fingerprints.get(client)]
        copies = int(np.bincount(np.concatenate(dealt)).max(initial=1)) if dealt else 1
        settings = {"level": config.dp_level, "budget": config.dp_epsilon, "delta": config.dp_delta}
        return {
            **settings,
            "clip": config.dp_clip,
            "accountant": "rdp",
            "most_copies": copies,
            **self._ledger.summary(),
        }

    def _images_of(self, client: int) -> int | None:
        roster = self._roster
        if not roster.simulation and client not in roster.hosts:
            return None
        if roster.fingerprints.get(client):
            return roster.reports[roster.hosts[client]].own_images
        return len(self._inputs.training_rows[client])
