"""Who trains, and how their models meet."""

from collections.abc import Collection
from importlib import import_module
from typing import Literal

from fedflower.config.keys.declaration import BY_STRATEGY, MAX_CLIENTS, MAX_ROUNDS, Keys, Role, When, key, when

_KRUM = when("aggregator", "krum", plugins=True)


def _built_in(registry: str) -> Collection[str]:
    return getattr(import_module("fedflower.strategies"), registry)  # late, since it imports Flower


def _server(*optimizers: str) -> When:
    chosen = when("server-optimizer", *optimizers, plugins=True)
    return When(chosen.text, lambda config, traits: traits.is_centralized and chosen.holds(config, traits))


class FederationKeys(Keys):
    owner = "federation"

    strategy: str = key(
        "fedavg", "How the clients' models meet", Role.METHOD,
        names=lambda: _built_in("STRATEGIES"), plugin="class", names_itself=True,
    )  # fmt: skip
    num_clients: int = key(
        100, "Data owners; `auto` counts the data's own, or is 100 as far as the images suffice",
        is_automatic=True, ge=1, le=MAX_CLIENTS, changes_step_cost=False,
    )  # fmt: skip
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
        "",
        "Options of a strategy or a server optimizer of your own",
        Role.METHOD,
        read=When("either is your own", lambda config, _: ":" in config.strategy + config.server_optimizer),
    )
    fraction_train: float = key(
        0.1, "Share of the clients that are sampled in each round; `auto` is a tenth, and at least ten", Role.METHOD,
        is_automatic=True, read=BY_STRATEGY, gt=0, le=1, changes_step_cost=False,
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
    server_optimizer: str = key(
        "none", "What the server makes of the step to the aggregate", Role.METHOD,
        read=BY_STRATEGY, names=lambda: _built_in("SERVER_OPTIMIZERS"), plugin="class",
    )  # fmt: skip
    server_learning_rate: float = key(
        0.0, "The server's step size; 0 is 0.01 for the adaptive optimizers, and otherwise 1", Role.METHOD,
        read=BY_STRATEGY, ge=0, le=100,
    )  # fmt: skip
    server_momentum: float = key(
        0.9, "Decay of the server's first moment", Role.METHOD, read=_server("momentum", "adam", "yogi"), ge=0, lt=1
    )
    server_beta2: float = key(0.99, "Decay of its second moment", Role.METHOD, read=_server("adam", "yogi"), ge=0, lt=1)
    server_tau: float = key(
        0.001,
        "Added to the root of its second moment",
        Role.METHOD,
        read=_server("adam", "yogi", "adagrad"),
        gt=0,
        le=1e3,
    )


class ExchangeKeys(Keys):
    """These mean the same at a server and in a gossip client, so a verdict compares only runs that share them."""

    owner = "exchange"

    aggregator: str = key(
        "mean", "How several models become one, at the server or in a gossip client",
        names=lambda: _built_in("AGGREGATORS"), plugin="class", names_itself=True,
    )  # fmt: skip
    aggregator_options: str = key("", "Options of an aggregator of your own", read=when("aggregator", plugins=True))
    trimmed_mean_share: float = key(
        0.2, "Share of the values cut at each end", read=when("aggregator", "trimmed-mean", plugins=True), ge=0, lt=0.5
    )
    krum_faulty_share: float = key(0.2, "Share of the models that may be faulty", read=_KRUM, ge=0, lt=0.5)
    krum_kept: int = key(1, "Models that are averaged; 0 is all but the faulty share", read=_KRUM, ge=0, le=MAX_CLIENTS)
    clipped_radius: float = key(
        0.0,
        "Longest pull of one model; 0 is the median distance",
        read=when("aggregator", "clipped", plugins=True),
        ge=0,
        le=1e9,
    )
    compression: str = key(
        "none", "The codec for what clients send", names=lambda: _built_in("CODECS"), plugin="class", names_itself=True
    )
    top_k_share: float = key(
        0.01, "Share of the values that are sent", read=when("compression", "top-k", plugins=True), gt=0, le=1
    )
    consensus_step: float = key(
        0.0, "How far a client moves towards its neighbours' public models; `auto` suits the codec and the graph, "
        "and 0 is the codec's own value", Role.METHOD, is_automatic=True,
        read=When("gossip is compressed", lambda config, traits: traits.uses_graph and config.compression != "none"),
        ge=0, le=1,
    )  # fmt: skip
    compression_options: str = key("", "Options of a codec of your own", read=when("compression", plugins=True))
