"""Combinations without a meaning are refused before any training, with the reason."""

import pytest

from fedflower.base.errors import InputError
from tests.support.experiments import prepare


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"strategy": "gossip", "server-optimizer": "adam"}, "no server takes a step"),
        ({"strategy": "gossip", "aggregator": "median", "compression": "int8"}, "needs each neighbour's model"),
        ({"strategy": "gossip", "topology": "one-peer-exp", "compression": "int8"}, "changes a client's neighbours"),
        ({"strategy": "cyclic", "aggregator": "median"}, "no models meet"),
        ({"strategy": "cyclic", "compression": "sign"}, "no recent model"),
        ({"strategy": "pfedla", "aggregator": "krum"}, "takes no aggregator"),
        ({"strategy": "scaffold", "aggregator": "median"}, "mean of the clients'"),
        ({"strategy": "gossip", "aggregator": "median", "gossip-steps": 2}, "Set gossip-steps = 1"),
        ({"strategy": "scaffold", "momentum": 0.9}, "plain SGD"),
        ({"strategy": "gradient-tracking", "optimizer": "adamw"}, "plain SGD"),
        ({"strategy": "gradient-tracking", "aggregator": "median"}, "aggregator = mean"),
        ({"strategy": "push-sum", "compression": "top-k"}, "by its mass"),
        ({"aggregator": "median", "weighting": "examples"}, "counts every model once"),
        ({"aggregator": "meadian"}, "Did you mean 'median'"),
        ({"compression": "midhinge:Midhinge"}, "subclass of fedflower.strategies.Codec"),
        ({"strategy": "fedflower.strategies:RoundStrategy"}, "must define combine"),
        ({"faulty-clients": "2-4"}, "names client 4. Choose from 0 to 3"),
        ({"faulty-clients": "north"}, "cannot read 'north'"),
    ],
)
def test_it_is_refused(settings, reason):
    with pytest.raises(InputError, match=reason):
        prepare(**{"num-clients": 4, **settings})
