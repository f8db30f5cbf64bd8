"""python -m benchmarks.devices [--devices N] [--rounds N] [--plain] [--set KEY=VALUE]

The processor time that a round costs each device and the server, in a real fleet on loopback. It needs nginx.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.live_fleet import LiveFleet, kill_tree

WARM_UP_ROUNDS = 2


def with_descendants(roots: list[psutil.Process]) -> set[psutil.Process]:
    return {member for root in roots for member in (root, *root.children(recursive=True))}


def cpu_seconds(roots: list[psutil.Process]) -> float:
    """User and system time, with that of the children that have ended."""
    total = 0.0
    for process in with_descendants(roots):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def memory(roots: list[psutil.Process]) -> tuple[int, int]:
    """Resident bytes: without the mapped libraries, and with them."""
    own = resident = 0
    for process in with_descendants(roots):
        with suppress(psutil.NoSuchProcess):
            info = process.memory_info()
            own, resident = own + info.rss - info.shared, resident + info.rss
    return own, resident


def measure(fleet: LiveFleet, folder: Path, rounds: int, settings: list[str]) -> None:
    count, last = len(fleet.spec.devices), WARM_UP_ROUNDS + rounds
    settings = [f"num-clients={count}", f"num-server-rounds={last + 1}", "fraction-train=1", "eval-every=0", *settings]
    command = [sys.executable, "-m", "fedflower", "run", "--superlink", "fleet", "--out", str(folder)]
    settings = ["samples-per-client=100", "dirichlet-disjoint=false", "local-epochs=1", *settings]
    command += [word for setting in settings for word in ("--set", setting)]
    run = subprocess.Popen(command, env=fleet.env)

    def device(index: int) -> list[psutil.Process]:
        return [psutil.Process(fleet.device_process(index).pid), *fleet.trainers(index)]

    def lines() -> list[dict]:
        file = folder / "metrics.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def after(server_round: int) -> tuple[float, float, float]:
        while len(lines()) < server_round:
            if run.poll() is not None:
                raise SystemExit("The run ended early.")
            time.sleep(0.1)
        devices = sum(cpu_seconds(device(index)) for index in range(count)) / count
        return devices, cpu_seconds([psutil.Process(fleet.superlink_process().pid)]), time.monotonic()

    try:
        first = after(WARM_UP_ROUNDS)
        each, server, wall = ((end - start) / rounds for start, end in zip(first, after(last), strict=True))
        own, resident = memory(device(0))
        run.wait()
    finally:
        kill_tree(run)
    measured = lines()[WARM_UP_ROUNDS:last]
    if any(line["failures"] for line in measured):
        raise SystemExit("Some devices failed, so the figures would mislead.")
    training = sum(line["timing"]["training"] for line in measured) / rounds / count
    print(f"A device: {each:.2f} CPU seconds a round, of which {training:.2f} train and {each - training:.2f} do not.")
    print(f"The server: {server:.2f} CPU seconds a round for {count} devices. A round takes {wall:.1f} s.")
    print(f"A device between rounds: {own / 1e9:.2f} GB, or {resident / 1e9:.2f} GB with its libraries.")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--plain", action="store_true", help="under plain flower-supernode")
    parser.add_argument("--set", action="append", default=[], dest="settings")
    options = parser.parse_args()
    plain = range(options.devices if options.plain else 0)
    with tempfile.TemporaryDirectory() as scratch, LiveFleet(Path(scratch), options.devices, plain=plain) as fleet:
        measure(fleet, Path(scratch, "run"), options.rounds, options.settings)


if __name__ == "__main__":
    main()
