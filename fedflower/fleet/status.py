"""Who is online, and how each device did in its latest run."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from flwr.proto.node_pb2 import NodeInfo

from fedflower.base.errors import InputError
from fedflower.base.text import printable
from fedflower.fleet import layout
from fedflower.fleet.control import Control, FailedRun
from fedflower.fleet.refusals import refusals_in
from fedflower.fleet.stored import StoredFleet
from fedflower.runs.reader import Run, load_run

_MOST_RUNS = 20


@dataclass
class DeviceStatus:
    name: str
    partition_id: int | None
    state: str
    run: Path | None = None
    last_round: int | None = None
    """The last one in which its model counted."""
    seconds: float | None = None
    failure: str = ""


def device_statuses(fleet: StoredFleet, nodes: Iterable[NodeInfo], runs: Sequence[Run]) -> list[DeviceStatus]:
    """The folder's devices by partition id, then any other key that the SuperLink accepts. `runs` is newest first."""
    by_key = {node.public_key: node for node in nodes}
    partition_ids = {device.name: device.partition_id for device in fleet.devices_at_hand()}
    statuses = []
    for name in [*partition_ids, *(name for name in fleet.names() if name not in partition_ids)]:
        status = DeviceStatus(name, partition_ids.get(name), _state(by_key.pop(fleet.public_key(name), None)))
        for run in runs:
            if status.run is None:
                _add_history(status, run)
        statuses.append(status)
    for node in by_key.values():
        state = f"{_state(node)}; its key is not in this folder (node {node.node_id})"
        statuses.append(DeviceStatus(printable(node.name) or str(node.node_id), None, state))
    return statuses


def add_refusals(statuses: Iterable[DeviceStatus], failed: Sequence[FailedRun]) -> None:
    """A run that a device refused has no rounds. Its refusal stands until the device has trained again."""
    refused = [(run.ended, refusals_in(run.error)) for run in failed[:_MOST_RUNS]]
    for status in statuses:
        trained = (status.run / "metrics.jsonl").stat().st_mtime if status.run else 0
        for ended, reasons in reversed(refused):
            if (reason := reasons.get(status.name.casefold())) and ended.timestamp() > trained:
                status.failure = f"refused on {ended.astimezone():%Y-%m-%d %H:%M}: {printable(reason)}"


def latest_runs(fleet: StoredFleet, control: Control) -> list[Run]:
    """The runs on devices whose folders this machine can read, newest first."""
    try:
        server_folder = Path(fleet.spec().state_dir / layout.SERVER)
    except InputError:
        return []
    folders = {server_folder / name for name in control.run_folders()}
    with suppress(OSError):
        folders.update((server_folder / "runs").iterdir())
    written, runs = {}, []
    for folder in folders:
        with suppress(OSError):
            written[folder] = (folder / "metrics.jsonl").stat().st_mtime
    for folder in sorted(written, key=written.__getitem__, reverse=True)[:_MOST_RUNS]:
        with suppress(InputError, OSError):
            if (run := load_run(folder)).metrics and not run.info["simulated"]:
                runs.append(run)
    return runs


def render_statuses(statuses: Sequence[DeviceStatus]) -> str:
    rows = [["Device", "Partition", "State", "Run", "Last round", "Seconds", "Last failure"]]
    for status in statuses:
        seconds = None if status.seconds is None else f"{status.seconds:.1f}"
        run = status.run and printable(status.run.name)
        cells = [
            status.name,
            status.partition_id,
            status.state,
            run,
            status.last_round,
            seconds,
            status.failure or None,
        ]
        rows.append(["-" if cell is None else str(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    online = sum(status.state.startswith("online") for status in statuses)
    return "\n".join([*lines, "", f"{online} of {len(statuses)} online."])


def _state(node: NodeInfo | None) -> str:
    if node is None:
        return "not registered"
    if node.status == "offline" and node.last_deactivated_at:
        return f"offline since {datetime.fromisoformat(node.last_deactivated_at).astimezone():%Y-%m-%d %H:%M}"
    return "never connected" if node.status == "registered" else node.status


def _client_in(run: Run, status: DeviceStatus) -> int | None:
    names = [name.casefold() for name in run.info.get("client_names") or run.config.device_names]
    if status.name.casefold() in names:
        return names.index(status.name.casefold())
    # A run knows a device only by its partition id if it never joined, or if the first release made the run.
    number = status.partition_id
    return number if not names or (number is not None and names[number : number + 1] == [f"device-{number}"]) else None


def _add_history(status: DeviceStatus, run: Run) -> None:
    client = _client_in(run, status)
    for line in run.metrics:
        if client in line.get("failed_clients", ()):
            status.run, status.failure = run.path, f"round {line['round']}: {printable(line['failures'][str(client)])}"
        elif client in line.get("clients", ()):
            status.run, status.last_round = run.path, line["round"]
            status.seconds = line.get("client_seconds", {}).get(str(client))
