"""python -m benchmarks [CASE...] [--dataset PATH] [--turns N] [--pfl PYTHON] [--only NAME...]"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import contenders, flop_limit, gpu_path, growth_with_clients, operators
from benchmarks.contenders import Measurement
from fedflower.base import machine
from fedflower.config import Config
from fedflower.data import load_dataset

Contenders = dict[str, Callable[[], Measurement]]

stock_threads = sorted({1, min(2, machine.cores())})


@dataclass(frozen=True)
class Options:
    turns: int
    pfl: str | None
    only: list[str]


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


def race(config: Config, options: Options, others: Contenders, cohort_sizes: tuple[int, ...] = ()) -> None:
    ours = {"fedflower": config} | {f"cohorts of {size}": config.replace(cohort_size=size) for size in cohort_sizes}
    others = {name: run for name, run in others.items() if any(word in name for word in options.only or [""])}
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(options.turns):
        for name, own in ours.items():
            describe(name, found := contenders.fedflower(own))
            split_round(config, found)
            seconds[name] += found.seconds
        for name, run in others.items():
            describe(name, found := run())
            seconds[name] += found.seconds
    for name in ours:
        ratios = (f"{median(seconds[other]) / median(seconds[name]):.2f}x {other}" for other in others)
        print(f"  {name}: {median(seconds[name]):.2f} s a round", *ratios, sep=", ")


def baselines(config: Config) -> Contenders:
    return {
        "the plain loop": partial(contenders.plain_loop, config),
        "stock Flower": partial(stock_at_its_best, config),
    }


def stock_at_its_best(config: Config) -> Measurement:
    """The first call tries each number of threads per worker, and later ones keep to the fastest."""
    found = {}
    for threads in stock_threads:
        found[threads] = contenders.stock_flower(config, threads)
        if len(stock_threads) > 1:
            describe(f"stock Flower, {threads} per worker", found[threads])
    stock_threads[:] = [min(found, key=lambda threads: median(found[threads].seconds))]
    return found[stock_threads[0]]


def fedavg(base: Config, options: Options) -> None:
    config = base.replace(num_clients=500, clients_per_round=10, batch_size=10, num_server_rounds=3)
    pfl: Contenders = {"pfl-research": partial(contenders.pfl_research, config, options.pfl)} if options.pfl else {}
    race(config, options, baselines(config) | pfl)


def gossip(base: Config, options: Options) -> None:
    config = base.replace(strategy="gossip", num_clients=50, num_server_rounds=2)
    race(config, options, baselines(config))


def cnn(base: Config, options: Options) -> None:
    config = base.replace(strategy="gossip", model="cnn", num_server_rounds=6)
    race(config, options, {"the plain loop": partial(contenders.plain_loop, config)}, cohort_sizes=(5, 10))


def cohort(base: Config, options: Options) -> None:
    """Operators per client and step, at batch 10."""
    config = base.replace(batch_size=10)
    alone, together = (operators.per_client_and_step(config.replace(cohort_size=size)) for size in (1, 32))
    for kind, one, many in zip(("operators", "without views"), alone, together, strict=True):
        print(f"  {kind:<26}{one:8.1f} alone, {many:.1f} in a cohort of 32: {one / many:.1f}x fewer")


def server(base: Config, options: Options) -> None:
    """The server's processor time for 500 gossiping ResNets on exp, in the rounds that are not evaluated."""
    describe("fedflower", found := contenders.fedflower(large_fleet(base)))
    each = " ".join(f"{seconds / 500 * 1e3:.1f}" for seconds in found.server_seconds[:-1])
    print(f"    the server takes {median(found.server_seconds[:-1]) / 500 * 1e3:.1f} ms per client and round ({each})")


def large_fleet(base: Config) -> Config:
    """A single step per client, so that several rounds are affordable."""
    return base.replace(strategy="gossip", num_clients=500, samples_per_client=10, local_epochs=1, num_server_rounds=3)


def resident(base: Config, options: Options) -> None:
    """200 ResNets on exp. Resident models get more rounds, since their first also map the workers' shared memory."""
    config, outside = large_fleet(base).replace(num_clients=200), []
    for name, rounds in (("off", 4), ("on", 8)):
        describe(
            f"resident = {name}", found := contenders.fedflower(config.replace(resident=name, num_server_rounds=rounds))
        )
        if found.info["resident"] != (name == "on"):
            sys.exit("The memory does not hold these models. They need about 10 GB.")
        outside.append(found.outside_training)
    stored, kept = outside
    print(f"  outside training: {stored:.2f} s stored and {kept:.2f} s resident, which is {kept / stored:.2f} of it")


def gpu(base: Config, options: Options) -> None:
    if not gpu_path.check_and_time(base):
        sys.exit(1)


def growth(base: Config, options: Options) -> None:
    growth_with_clients.compare(base, options.turns)


def start(base: Config, options: Options) -> None:
    """From the command to the end of a first round that has next to no work."""
    config = base.replace(
        num_clients=500, clients_per_round=2, samples_per_client=10, local_epochs=1, num_server_rounds=2
    )
    configs = {model: config.replace(model=model) for model in ("resnet18-gn", "cnn")}
    for label, each in (configs | {"the default run": Config().replace(num_server_rounds=2)}).items():
        times = [contenders.fedflower(each).first_round_at for _ in range(1 + options.turns)]
        print(f"  {label:<26}{median(times[1:]):.1f} s", flush=True)  # the first turn warms the caches


CASES = {case.__name__: case for case in (fedavg, gossip, cnn, cohort, server, resident, growth, start, gpu)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time fedflower against its baselines.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--dataset", default="cifar10", help="CIFAR-10, by Hub name or path")
    parser.add_argument("--turns", type=int, default=2, help="how often the contenders take turns")
    parser.add_argument("--pfl", metavar="PYTHON", help="a Python that can import pfl-research and torchvision")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="the rivals: plain, stock or pfl")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}; choose from {', '.join(CASES)}")
    recipe = {"model": "resnet18-gn", "samples-per-client": 100, "batch-size": 40, "eval-every": 0, "eval-samples": 100}
    recipe |= {"num-clients": 100, "fraction-train": 0.1, "partition": "dirichlet", "dirichlet-disjoint": False}
    dataset = str(path.resolve()) if (path := Path(arguments.dataset)).exists() else arguments.dataset
    shared = Config.parse({**recipe, "dataset": dataset, "device": "cpu"})
    load_dataset(shared)
    print(f"{machine.processor_name()}, {machine.cores()} cores")
    for case in arguments.cases or CASES:
        print(case, flush=True)
        CASES[case](shared, Options(arguments.turns, arguments.pfl, arguments.only))
