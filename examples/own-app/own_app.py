"""fedflower's gossip in an app of your own: eight nodes agree on the mean of their numbers.

Where fedflower is installed:

    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1 flwr run . --stream --federation-config num-supernodes=8
"""

import numpy as np
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedflower.strategies import Gossip, from_record, starting_model, to_record
from fedflower.topologies import build

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    result = Gossip(build("exp", 8)).start(grid, to_record({"value": np.zeros(1)}), num_rounds=10)
    spread = result.train_metrics_clientapp[10]["consensus_distance"]
    print(f"mean {from_record(result.arrays)['value'][0]:.3f}, spread {spread:.3f}")


@client.train()
def train(message: Message, context: Context) -> Message:
    model = starting_model(message.content)  # the mix of the neighbours' models
    if message.content["config"]["server-round"] == 1:
        model = {"value": np.array([float(context.node_config["partition-id"])])}
    content = RecordDict({"arrays": to_record(model), "metrics": MetricRecord({"num-examples": 1})})
    return Message(content, reply_to=message)
