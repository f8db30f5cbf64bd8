"""What a run has spent, as `privacy` in run.json states it. It follows from the ledger."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedflower.config import Config
from fedflower.privacy.accounting import ORDERS, Release, epsilon_of, renyi_cost
from fedflower.privacy.ledger import Account, largest_spending
from fedflower.privacy.refusals import most_copies


def statement(
    config: Config, accounts: Mapping[int, Account], count_epsilon: float, dealt: Mapping[int, np.ndarray]
) -> dict[str, Any]:
    """`dealt` has the rows of the clients that the server dealt any. It may be empty where none has two holders."""
    copies = most_copies(list(dealt.values()))
    stated: dict[str, Any] = {
        "level": config.dp_level,
        "budget": config.dp_epsilon,
        "delta": config.dp_delta,
        "clip": config.dp_clip,
    }
    stated |= {"accountant": "rdp", "most_copies": copies, **largest_spending(accounts, count_epsilon, config.dp_delta)}
    if config.dp_level == "image" and not count_epsilon:
        stated["exact_counts"] = True
    if config.dp_level == "image" and copies > 1:
        whole = count_epsilon * copies + epsilon_of(_cost_with_copies(accounts, dealt), config.dp_delta)
        stated |= {"epsilon_of_one_copy": stated["epsilon"], "epsilon": max(whole, stated["epsilon"])}
    return stated


def _cost_with_copies(accounts: Mapping[int, Account], dealt: Mapping[int, np.ndarray]) -> np.ndarray:
    """At each order, the most that any image has cost over all the clients that hold it."""
    holdings: list[tuple[np.ndarray, np.ndarray]] = []
    for client in dealt.keys() & accounts.keys():
        (turn, paid, _), (rows, copies) = accounts[client], np.unique(dealt[client], return_counts=True)
        for number in np.unique(copies).tolist():
            holdings.append((rows[copies == number], renyi_cost({_for_copies(turn, number): paid})))
    if not holdings:
        return np.zeros(len(ORDERS))
    images, sizes = np.concatenate([rows for rows, _ in holdings]), [len(rows) for rows, _ in holdings]
    by_order: Sequence[np.ndarray] = list(np.transpose([cost for _, cost in holdings]))
    return np.array([np.bincount(images, np.repeat(costs, sizes)).max() for costs in by_order])


def _for_copies(turn: Release, copies: int) -> Release:
    """A bound for one client's copies of an image: whenever a step samples one, take it to have sampled all."""
    if copies == 1:
        return turn
    return Release(turn.noise_multiplier / copies, 1 - (1 - turn.sampling_rate) ** copies, turn.steps)
