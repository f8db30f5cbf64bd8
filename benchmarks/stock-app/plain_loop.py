"""Baseline: no framework. One single-threaded process per core, with all models in shared memory."""

import json
import multiprocessing
import random
import sys
import time
from pathlib import Path

import torch
from stock_training import build_model, mixed, read_job, train

folder = sys.argv[1]
job = read_job(folder)
torch.set_num_threads(1)
first = build_model(job["model"]).state_dict()
is_gossip = job["strategy"] == "gossip"
slots = job["num-clients"] if is_gossip else job["clients-per-round"]
stores = [
    {key: value.expand(slots, *value.shape).clone().share_memory_() for key, value in first.items()} for _ in range(2)
]


def work(parity: int, slot: int, client: int) -> None:
    def stored(index: int) -> dict[str, torch.Tensor]:
        return {key: value[index] for key, value in stores[parity].items()}

    start = mixed([stored(source) for source in job["rows"][slot][0]], job["rows"][slot][1]) if is_gossip else stored(0)
    for key, value in train(folder, client, start).items():
        stores[1 - parity][key][slot] = value


with multiprocessing.get_context("fork").Pool(job["cores"]) as pool:
    times = [time.perf_counter()]
    for number in range(job["num-server-rounds"]):
        clients = range(slots) if is_gossip else random.sample(range(job["num-clients"]), slots)
        pool.starmap(work, [(number % 2, slot, client) for slot, client in enumerate(clients)], chunksize=1)
        if not is_gossip:
            for value in stores[1 - number % 2].values():
                value[0] = value.mean(dim=0)
        times.append(time.perf_counter())
Path(folder, "times.json").write_text(json.dumps(times))
