"""The server's optimizers, with Flower's own strategies as the oracle."""

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fedflower.strategies import from_record, to_record
from tests.support.fake_grid import FakeGrid
from tests.support.quadratic import QuadraticRun, descend

pytestmark = pytest.mark.usefixtures("message_identity")

ADAPTIVE = {"eta": 0.05, "tau": 0.002, "fraction_evaluate": 0.0}
ORACLES = {
    "momentum": lambda: flower.FedAvgM(server_learning_rate=0.05, server_momentum=0.8, fraction_evaluate=0.0),
    "adam": lambda: flower.FedAdam(beta_1=0.8, beta_2=0.95, **ADAPTIVE),
    "yogi": lambda: flower.FedYogi(beta_1=0.8, beta_2=0.95, **ADAPTIVE),
    "adagrad": lambda: flower.FedAdagrad(**ADAPTIVE),
}


def stock_client(message, context):
    weights = descend(from_record(message.content["arrays"])["w"], context.node_config["partition-id"], 6)
    content = {"arrays": to_record({"w": weights}), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)


@pytest.mark.parametrize("name", ORACLES)
def test_it_takes_the_steps_of_flowers_strategy(name):
    settings = {"server-learning-rate": 0.05, "server-momentum": 0.8, "server-beta2": 0.95, "server-tau": 0.002}
    expected = ORACLES[name]().start(FakeGrid(stock_client, 6), to_record({"w": np.zeros(64)}), 8)
    found = QuadraticRun(8, server_optimizer=name, **settings).final
    assert np.abs(found).max() > 0.1
    np.testing.assert_allclose(found, from_record(expected.arrays)["w"], atol=1e-12)
