"""Who pays for which round of a private run."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from fedflower.config import Config
from fedflower.privacy import counts
from fedflower.privacy.accounting import Release
from fedflower.privacy.ledger import SERVER, Account, Ledger, largest_spending
from fedflower.strategies import STRATEGIES, RoundStrategy, sample_size


class PrivateRounds:
    """`images_of` gives the count that a client's turns follow, or None while that is unknown.

    `count_epsilon` is what that count costs, where it is not what a new run would pay.
    """

    def __init__(
        self,
        config: Config,
        strategy: RoundStrategy,
        images_of: Callable[[int], int | None],
        count_epsilon: float | None = None,
    ) -> None:
        self.config, self._strategy, self._images_of = config, strategy, images_of
        rounds = range(1, config.num_server_rounds + 1)
        self._planned = Counter(spender for server_round in rounds for spender in self.expected_in(server_round))
        count_epsilon = counts.count_epsilon(config) if count_epsilon is None else count_epsilon
        self.ledger = Ledger(config, max(self._planned.values()), count_epsilon, self._unnoised)

    def spenders(self, clients: Sequence[int]) -> Sequence[int]:
        return [SERVER] if self.config.dp_level == "client" else clients

    def expected_in(self, server_round: int) -> Sequence[int]:
        """The server knows a seeded sample, so that earns no discount. A user's strategy may ask anybody."""
        is_known = self.config.dp_level == "image" and self.config.strategy in STRATEGIES
        return self.spenders(self._strategy.select(server_round) if is_known else range(self.config.num_clients))

    def calibrate(self) -> dict[str, Any]:
        """Chooses the noise, smallest client first, and returns what the whole run will spend."""
        for spender in sorted(self._planned, key=lambda each: 0 if each == SERVER else self._images_of(each) or 0):
            self.ledger.account_of(spender)
        planned = {
            spender: each._replace(paid=self._planned[spender]) for spender, each in self.ledger.accounts.items()
        }
        return largest_spending(planned, self.ledger.count_epsilon, self.config.dp_delta)

    def _unnoised(self, spender: int) -> Account | None:
        config = self.config
        if spender == SERVER:
            sampled = sample_size(config.num_clients, config.fraction_train, config.clients_per_round)
            return Account(Release(0.0, sampled / config.num_clients, 1))
        if (images := self._images_of(spender)) is None:
            return None
        return Account(Release.of_images(config, images), images=images if self.ledger.count_epsilon else 0)
