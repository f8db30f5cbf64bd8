"""Who pays for which round of a private run."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from fedflower.config import Config
from fedflower.privacy.accounting import Turn
from fedflower.privacy.ledger import SERVER, Ledger
from fedflower.strategies import STRATEGIES, RoundStrategy, sample_size


class PrivateRounds:
    """`images_of` gives a client's number of training images, or None while that is unknown."""

    def __init__(self, config: Config, strategy: RoundStrategy, images_of: Callable[[int], int | None]) -> None:
        self.config, self._strategy, self._images_of = config, strategy, images_of
        rounds = range(1, config.num_server_rounds + 1)
        self._planned = Counter(spender for server_round in rounds for spender in self.expected_in(server_round))
        self.ledger = Ledger(config, max(self._planned.values()), self._unnoised)

    def spenders(self, clients: Sequence[int]) -> Sequence[int]:
        return [SERVER] if self.config.dp_level == "client" else clients

    def expected_in(self, server_round: int) -> Sequence[int]:
        """The server knows a seeded sample, so that earns no discount. A user's strategy may ask anybody."""
        is_known = self.config.dp_level == "image" and self.config.strategy in STRATEGIES
        return self.spenders(self._strategy.select(server_round) if is_known else range(self.config.num_clients))

    def calibrate(self) -> dict[str, Any]:
        """Chooses the noise, smallest client first, and returns what the whole run will spend."""
        for spender in sorted(self._planned, key=lambda each: 0 if each == SERVER else self._images_of(each) or 0):
            self.ledger.turn_of(spender)
        return self.ledger.summary(self._planned)

    def _unnoised(self, spender: int) -> Turn | None:
        config = self.config
        if spender == SERVER:
            sampled = sample_size(config.num_clients, config.fraction_train, config.clients_per_round)
            return Turn(0.0, sampled / config.num_clients, 1)
        return None if (images := self._images_of(spender)) is None else Turn.of_images(config, images)
