"""Who trains, and how their models meet."""

from collections.abc import Collection
from importlib import import_module
from typing import Literal

from fedflower.config.keys.declaration import BY_STRATEGY, MAX_CLIENTS, MAX_ROUNDS, Keys, Role, key, when


def _built_in(registry: str) -> Collection[str]:
    return getattr(import_module("fedflower.strategies"), registry)  # late, since it imports Flower


class FederationKeys(Keys):
    owner = "federation"

    strategy: str = key(
        "fedavg", "How the clients' models meet", Role.METHOD,
        names=lambda: _built_in("STRATEGIES"), plugin="class", names_itself=True,
    )  # fmt: skip
    num_clients: int = key(
        100, "Data owners, whatever the number of SuperNodes", ge=1, le=MAX_CLIENTS, changes_step_cost=False
    )
    num_server_rounds: int = key(
        30, "Rounds of training", ge=1, le=MAX_ROUNDS, changes_on_resume=True, changes_step_cost=False
    )
    seed: int = key(
        0, "Decides the split, the first model, sampling, batches and augmentation",
        ge=0, lt=2**32, changes_step_cost=False,
    )  # fmt: skip


class StrategyKeys(Keys):
    owner = "strategy"

    strategy_options: str = key(
        "", "Free text for a strategy of your own", Role.METHOD, read=when("strategy", plugins=True)
    )
    fraction_train: float = key(
        0.1, "Share of the clients that are sampled in each round", Role.METHOD,
        read=BY_STRATEGY, gt=0, le=1, changes_step_cost=False,
    )  # fmt: skip
    clients_per_round: int = key(
        0, "Exact count; above 0 it wins over `fraction-train`", Role.METHOD,
        read=BY_STRATEGY, ge=0, le=MAX_CLIENTS, changes_step_cost=False,
    )  # fmt: skip
    weighting: Literal["uniform", "examples"] = key(
        "uniform", "A client's weight in the server's average", Role.METHOD, read=BY_STRATEGY
    )
    pfedla_learning_rate: float = key(
        0.005, "Step size of pFedLA's hypernetworks", Role.METHOD, read=BY_STRATEGY, ge=0, le=100
    )


class ExchangeKeys(Keys):
    """These mean the same at a server and in a gossip client, so a verdict compares only runs that share them."""

    owner = "exchange"

    aggregator: str = key(
        "mean", "How several models become one, at the server or in a gossip client",
        names=lambda: _built_in("AGGREGATORS"), plugin="class", names_itself=True,
    )  # fmt: skip
    aggregator_options: str = key("", "Free text for an aggregator of your own", read=when("aggregator", plugins=True))
    compression: str = key(
        "none", "The codec for what clients send", names=lambda: _built_in("CODECS"), plugin="class", names_itself=True
    )
    compression_options: str = key("", "Free text for a codec of your own", read=when("compression", plugins=True))
