"""python -m benchmarks.throttled_links [--mbps M] [--set KEY=VALUE]

The clock against three real devices on throttled loopback links. Rounds on free links give Flower's fixed cost.
It needs nginx.
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path

from fedflower.runs.reader import load_run
from tests.support.live_fleet import LiveFleet
from tests.support.real_flower import as_options, fedflower
from tests.support.relay import Throttle

DEVICES, ROUNDS, WARM_UP_ROUNDS = 3, 5, 2
RUN = {
    "num-clients": DEVICES, "fraction-train": 1.0, "samples-per-client": 10, "local-epochs": 1, "input-size": 32,
    "num-server-rounds": ROUNDS + 1, "eval-every": 0, "personalised": "off", "report": False,
}  # fmt: skip
# Upload and download, in multiples of --mbps: of each device, or of the server.
CASES = {
    "free links": {},
    "thin uplinks": dict.fromkeys(range(DEVICES), (1, 4)),
    "one slow site": {0: (1, 2)},
    "thin server": {"server": (4, 4)},
}


def throttle(fleet: LiveFleet, speeds: dict, mbps: float) -> str:
    """Returns the links table that says the same."""
    shared = Throttle(), Throttle()
    for device, link in fleet.links.items():
        link.up, link.down = shared if "server" in speeds else (Throttle(), Throttle())
        up, down = speeds["server"][::-1] if "server" in speeds else speeds.get(device, (math.inf, math.inf))
        link.up.bytes_per_second, link.down.bytes_per_second = 125_000 * mbps * up, 125_000 * mbps * down
    rows = [f"{name},{mbps * up},{mbps * down}" for name, (up, down) in speeds.items()]
    return "\n".join(["client,upload-mbps,download-mbps", "default,100000,100000", *rows])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--mbps", type=float, default=0.25)
    parser.add_argument("--set", action="append", default=[], dest="settings")
    options = parser.parse_args()
    settings = RUN | dict(setting.split("=", 1) for setting in options.settings)
    with tempfile.TemporaryDirectory() as scratch, LiveFleet(Path(scratch), DEVICES, relayed=range(DEVICES)) as fleet:
        fixed = None
        for name, speeds in CASES.items():
            (links := Path(scratch, "links.csv")).write_text(throttle(fleet, speeds, options.mbps))
            arguments = ["--superlink", "fleet", *as_options(settings | {"links": links}), "--out", Path(scratch, name)]
            if (done := fedflower("run", *arguments, env=fleet.env)).returncode:
                raise SystemExit(done.stderr)
            lines = load_run(Path(scratch, name)).metrics[WARM_UP_ROUNDS:ROUNDS]
            if any(line["failures"] for line in lines):
                raise SystemExit("Some devices failed, so the figures would mislead.")
            measured, clock = (
                statistics.fmean(line[key] for line in lines) for key in ("seconds", "simulated_seconds")
            )
            fixed = measured - clock if fixed is None else fixed
            error = (clock + fixed) / measured - 1
            print(f"{name}: {measured:.1f} s a round, against {clock:.1f} + {fixed:.1f} s ({error:+.0%})", flush=True)


if __name__ == "__main__":
    main()
