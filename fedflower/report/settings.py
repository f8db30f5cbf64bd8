"""The settings that decide a run's result, apart from its seed."""

from fedflower.config import OPERATIONAL_KEYS, Config, Scalar

Settings = dict[str, Scalar]

MODE_KEYS = frozenset({
    "strategy", "clients-per-round", "weighting", "topology", "topology-degree", "topology-rewiring", "topology-data",
    "gossip-steps", "pfedla-learning-rate",
})  # fmt: skip
"""How the models meet. Two runs that differ only in these did the same task by different means."""

_WITHOUT_EFFECT = OPERATIONAL_KEYS | {"seed", "keep-rounds", "keep-clients", "eval-clients", "personalised"}
_RULES_WITH_OPTIONS = ("fedprox", "moon", "fedala", "sam", "ditto", "fedbabu")


def settings_of(config: Config) -> Settings:
    """Without the keys that this config never reads, and with the share of clients turned into a count."""
    values = config.to_dict()
    del values["fraction-train"]
    samples_clients = config.strategy in ("fedavg", "pfedla")
    if samples_clients and not config.clients_per_round:
        from fedflower.strategies import sample_size

        values["clients-per-round"] = sample_size(config.num_clients, config.fraction_train)
    is_gossip = config.strategy == "gossip"
    read_by_prefix = {
        "clients-per-round": samples_clients,
        "weighting": config.strategy == "fedavg",
        "pfedla-": config.strategy == "pfedla",
        "topology": is_gossip,
        "gossip-": is_gossip,
        "topology-degree": config.topology in ("random-regular", "small-world"),
        "topology-rewiring": config.topology == "small-world",
        "dirichlet-": config.partition == "dirichlet",
        "labels-per-client": config.partition == "labels",
        "momentum": config.optimizer == "sgd",
        "lr-decay": config.lr_schedule == "exponential",
        "warmup-steps": config.lr_schedule == "cosine",
        "schedule-rounds": config.lr_schedule == "cosine",
        **{f"{rule}-": config.local_rule == rule for rule in _RULES_WITH_OPTIONS},
    }
    unread = tuple(prefix for prefix, is_read in read_by_prefix.items() if not is_read)
    return {key: value for key, value in values.items() if key not in _WITHOUT_EFFECT and not key.startswith(unread)}


def show_setting(value: Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
