"""What it costs to hide a run from its server.

    python -m benchmarks.blind_cost 12 100

For each number of sites it simulates FedAvg and gossip on `exp`, open and hidden, with one step of `resnet18-gn` at
each site. The processor time is that of all processes, the server's too, in the last round. Every round is evaluated.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from fedflower.experiment.planning import Placement
from fedflower.launch.progress import Display
from fedflower.launch.session import Session
from fedflower.protocol.events import Event, RoundEnded
from fedflower.runs.reader import load_run

SETTINGS = {
    "model": "resnet18-gn", "image-size": 32, "samples-per-client": 10, "local-epochs": 1, "fraction-train": 1.0,
    "num-server-rounds": 2, "eval-samples": 10, "report": False, "keep-checkpoint": False,
}  # fmt: skip


class Stopwatch(Display):
    def __init__(self) -> None:
        super().__init__(["run"], quiet=True)
        self.readings: list[float] = []

    def show(self, event: Event) -> None:
        if isinstance(event, RoundEnded):
            self.readings.append(0.0)
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    self.readings[-1] += sum(process.cpu_times()[:2])
        super().show(event)


def measure(counts: list[int]) -> None:
    print("Sites  Method  CPU s per site and round, open  hidden  Upload, hidden over open")
    with (
        tempfile.TemporaryDirectory() as scratch,
        Session(Placement(2, 0, 0, 2), 1, None, Path(scratch, "log")) as flower,
    ):
        for sites, strategy in ((sites, strategy) for sites in counts for strategy in ("fedavg", "gossip")):
            seconds, uploads = [], []
            for mode in ("off", "on"):
                folder = Path(scratch, f"{sites}-{strategy}-{mode}")
                own = {"num-clients": sites, "strategy": strategy, "blind-server": mode, "output-dir": str(folder)}
                if error := flower.run(SETTINGS | own, watch := Stopwatch()).error:
                    sys.exit(error)
                seconds.append((watch.readings[1] - watch.readings[0]) / sites)
                uploads.append(load_run(folder).metrics[-1]["bytes_uploaded"])
            print(f"{sites:5}  {strategy}  {seconds[0]:30.2f}  {seconds[1]:6.2f}  {uploads[1] / uploads[0]:24.3f}")


if __name__ == "__main__":
    measure(list(map(int, sys.argv[1:])))
