"""What papers and other frameworks call the keys and the methods, so that an error can point to ours."""

import re

from fedflower.base.errors import did_you_mean
from fedflower.config.catalogue import KEYS

_OTHER_NAMES = {
    "num-server-rounds": "rounds round num-rounds n-rounds global-rounds comm-round communication-rounds",
    "learning-rate": "lr local-lr client-lr local-learning-rate step-size",
    "server-learning-rate": "server-lr global-lr",
    "dirichlet-alpha": "alpha concentration label-skew",
    "num-clients": "clients n-clients users num-users num-partitions num-supernodes",
    "fraction-train": "fraction frac fraction-fit participation join-ratio",
    "local-epochs": "epochs num-epochs",
    "local-steps": "steps",
    "batch-size": "batch bs",
    "weight-decay": "wd",
    "fedprox-mu": "mu proximal-mu",
    "moon-mu": "mu",
    "dp-epsilon": "epsilon eps",
    "dp-delta": "delta",
    "strategy": "algorithm method",
    "topology": "graph",
    "dataset": "data",
    "partition": "split partitioner",
    "size-skew": "quantity-skew",
    "extra-metrics": "metric metrics evaluate-fn",
    "seed": "random-state",
}
_METHODS = {
    "fedavgm": "server-optimizer = momentum",
    "fedadam": "server-optimizer = adam",
    "fedyogi": "server-optimizer = yogi",
    "fedadagrad": "server-optimizer = adagrad",
    "fedsam": "local-rule = sam",
    **{rule: f"local-rule = {rule}" for rule in ("fedprox", "moon", "fedala", "sam", "ditto", "fedbn", "fedbabu")},
    "fedmedian": "aggregator = median",
    "fedtrimmedavg": "aggregator = trimmed-mean",
    "multikrum": "aggregator = krum",
    "dfedavg": "strategy = gossip",
    "decentralized": "strategy = gossip",
    "dpsgd": "strategy = gossip and local-steps = 1 for D-PSGD, or dp-level = image for DP-SGD",
    "dfedavgm": "strategy = gossip and momentum = 0.9",
    "dfedsam": "strategy = gossip and local-rule = sam",
    "fed3r": "strategy = ridge",
    "local": "strategy = alone",
}
_PARTS_OF_A_METHOD = ("strategy", "local-rule", "server-optimizer", "aggregator", "compression", "topology")


def keys_meant(word: str) -> list[str]:
    """The keys that go by this name elsewhere, or that turn on this method."""
    setting = _METHODS.get(word.replace("-", ""), "")
    return [key for key, others in _OTHER_NAMES.items() if word in others.split()] or re.findall(r"(\S+) =", setting)


def key_hint(name: str) -> str:
    """A sentence with a leading space, or nothing, as `did_you_mean` gives."""
    if meant := keys_meant(name):
        return f" Did you mean {' or '.join(map(repr, meant))}?"
    return did_you_mean(name, KEYS)


def value_hint(key: str, value: str) -> str:
    if setting := setting_for(key, value):
        return f" For that, set {setting}."
    return did_you_mean(value, KEYS[key].choices)


def setting_for(key: str, value: str) -> str:
    """What turns on the method that `value` names, where `key = value` does not."""
    if key not in _PARTS_OF_A_METHOD or value == "none":
        return ""
    elsewhere = (f"{other} = {value}" for other in _PARTS_OF_A_METHOD if value in KEYS[other].choices)
    setting = _METHODS.get(value.replace("-", "")) or next(elsewhere, "")
    return "" if setting == f"{key} = {value}" else setting
