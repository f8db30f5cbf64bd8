"""Baseline: Flower's built-in FedAvg, and gossip that sends neighbours by value. A node per client."""

import json
import time
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from stock_training import build_model, mixed, read_job, train

server = ServerApp()
client = ClientApp()


@client.train()
def train_client(message: Message, context: Context) -> Message:
    folder, config = str(context.run_config["job"]), message.content["config"]
    torch.set_num_threads(read_job(folder)["threads"])
    states = [record.to_torch_state_dict() for record in message.content.array_records.values()]
    state = mixed(states, config["weights"]) if "weights" in config else states[0]
    trained = train(folder, int(context.node_config["partition-id"]), state)
    content = RecordDict({"arrays": ArrayRecord(trained), "metrics": MetricRecord({"num-examples": 1})})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    folder = str(context.run_config["job"])
    job, times = read_job(folder), []
    first = ArrayRecord(build_model(job["model"]).state_dict())
    while len(nodes := sorted(grid.get_node_ids())) < job["num-clients"]:
        time.sleep(0.2)
    if job["strategy"] == "fedavg":
        FedAvg(fraction_train=job["clients-per-round"] / job["num-clients"], fraction_evaluate=0).start(
            grid, first, job["num-server-rounds"], evaluate_fn=lambda *_: times.append(time.perf_counter())
        )
    else:
        models = dict.fromkeys(nodes, first)
        times.append(time.perf_counter())
        for _ in range(job["num-server-rounds"]):
            messages = []
            for node, (sources, weights) in zip(nodes, job["rows"], strict=True):
                records = {str(source): models[nodes[source]] for source in sources}
                content = RecordDict({**records, "config": ConfigRecord({"weights": weights})})
                messages.append(Message(content, node, "train"))
            models = {reply.metadata.src_node_id: reply.content["arrays"] for reply in grid.send_and_receive(messages)}
            times.append(time.perf_counter())
    Path(folder, "times.json").write_text(json.dumps(times))
