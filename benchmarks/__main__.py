"""python -m benchmarks [CASE...] [--dataset PATH] [--turns N]"""

import argparse
from collections import defaultdict
from statistics import median

from benchmarks import contenders, flop_limit
from benchmarks.contenders import Measurement
from fedflower.base import machine
from fedflower.config import Config
from fedflower.data import load_dataset

stock_threads = sorted({1, min(2, machine.cores())})


def describe(name: str, found: Measurement) -> None:
    each = " ".join(f"{seconds:.2f}" for seconds in found.seconds)
    print(
        f"  {name:<26}{median(found.seconds):8.2f} s a round ({each}), peak {found.peak_bytes / 1e9:.2f} GB", flush=True
    )


def split_round(config: Config, found: Measurement) -> None:
    cores, whole = machine.cores(), sum(line["seconds"] for line in found.rounds)
    parts = {name: sum(line["timing"][name] for line in found.rounds) / cores for name in ("training", "mixing")}
    parts["evaluation"] = sum(line["timing"]["evaluation"] for line in found.rounds)
    parts["transport, storage and idling"] = whole - sum(parts.values())
    work = flop_limit.useful_flops(config.model) * sum(line["images_trained"] for line in found.rounds)
    peak = flop_limit.peak_flops()
    print("    " + ", ".join(f"{name} {seconds / whole:.1%}" for name, seconds in parts.items()))
    print(f"    {work / sum(found.seconds) / cores / peak:.0%} of the FLOP limit ({peak / 1e9:.0f} GFLOP/s per core)")


def race(config: Config, turns: int, with_stock: bool = True) -> None:
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(turns):
        describe("fedflower", found := contenders.fedflower(config))
        split_round(config, found)
        seconds["fedflower"] += found.seconds
        describe("plain loop", found := contenders.plain_loop(config))
        seconds["the plain loop"] += found.seconds
        if with_stock:
            seconds["stock Flower"] += stock_at_its_best(config).seconds
    ours = median(seconds.pop("fedflower"))
    for name, theirs in seconds.items():
        print(f"  fedflower is {median(theirs) / ours:.2f}x as fast as {name}")


def stock_at_its_best(config: Config) -> Measurement:
    """The first call tries each number of threads per worker, and later ones keep to the fastest."""
    found = {}
    for threads in stock_threads:
        found[threads] = contenders.stock_flower(config, threads)
        describe(f"stock Flower, {threads} per worker", found[threads])
    stock_threads[:] = [min(found, key=lambda threads: median(found[threads].seconds))]
    return found[stock_threads[0]]


def fedavg(base: Config, turns: int) -> None:
    race(base.replace(num_clients=500, clients_per_round=10, batch_size=10, num_server_rounds=3), turns)


def gossip(base: Config, turns: int) -> None:
    race(base.replace(strategy="gossip", num_clients=50, num_server_rounds=2), turns)


def cnn(base: Config, turns: int) -> None:
    race(base.replace(strategy="gossip", model="cnn", num_server_rounds=6), turns, with_stock=False)


def overhead(base: Config, turns: int) -> None:
    """500 gossiping ResNets on exp, which has the most mixing to do, evaluated on all test images."""
    config = base.replace(strategy="gossip", num_clients=500, num_server_rounds=2, eval_samples=0)
    describe("exp", found := contenders.fedflower(config))
    split_round(config, found)


def memory(base: Config, turns: int) -> None:
    """The same fleet on each graph, with a single step per client, so that several rounds are affordable."""
    config = base.replace(
        strategy="gossip", num_clients=500, samples_per_client=10, local_epochs=1, num_server_rounds=3
    )
    for topology in ("ring", "exp", "star", "full"):
        describe(topology, found := contenders.fedflower(config.replace(topology=topology)))
        outside = median(line["seconds"] - line["timing"]["training"] / machine.cores() for line in found.rounds)
        peaks = " ".join(f"{size / 1e9:.2f}" for size in found.peak_by_round)
        print(f"    {outside:.1f} s a round outside training; peak by round: {peaks} GB")


def scale(base: Config, turns: int) -> None:
    config, seconds = (
        base.replace(strategy="gossip", topology="ring", model="cnn", local_epochs=1, num_server_rounds=3),
        [],
    )
    for clients in (500, 5000):
        describe(f"{clients} clients", found := contenders.fedflower(config.replace(num_clients=clients)))
        seconds.append(median(found.seconds))
    print(f"  ten times the clients take {seconds[1] / seconds[0]:.1f}x the time")


def start(base: Config, turns: int) -> None:
    """From the command to the end of a first round that has next to no work."""
    config = base.replace(
        num_clients=500, clients_per_round=2, samples_per_client=10, local_epochs=1, num_server_rounds=2
    )
    for model in ("resnet18-gn", "cnn"):
        times = [contenders.fedflower(config.replace(model=model)).first_round_at for _ in range(turns)]
        print(f"  {model:<26}{median(times):8.1f} s")


CASES = {case.__name__: case for case in (fedavg, gossip, cnn, overhead, memory, scale, start)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time fedflower against two baselines.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--dataset", default="cifar10", help="CIFAR-10, by Hub name or path")
    parser.add_argument("--turns", type=int, default=2, help="how often the contenders take turns")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}; choose from {', '.join(CASES)}")
    recipe = {"model": "resnet18-gn", "samples-per-client": 100, "batch-size": 40, "eval-every": 0, "eval-samples": 100}
    shared = Config.parse({**recipe, "dataset": arguments.dataset, "device": "cpu"})
    load_dataset(shared)
    print(f"{machine.processor_name()}, {machine.cores()} cores")
    for case in arguments.cases or CASES:
        print(case, flush=True)
        CASES[case](shared, arguments.turns)
