"""The texts of `site status` and `site log`. A server wrote much of what they show, so each line is made printable."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import fedflower
from fedflower.base.errors import InputError
from fedflower.base.machine import in_bytes
from fedflower.base.text import counted, first_few, printable
from fedflower.client.device_budget import DeviceBudget
from fedflower.client.site_rules import STAFF_FOLDER, least_images
from fedflower.fleet.policy import read_policy
from fedflower.protocol import blind
from fedflower.site.approval import waiting_offers
from fedflower.site.device import InstalledDevice
from fedflower.site.erasing import run_folders
from fedflower.site.log import ANSWER, DAMAGED, FAULT, REFUSAL, RUN, TRAFFIC, Entry

_ANSWERS = {"query": "a description of the device", "train": "a model update", "evaluate": "scores"}
_SETBACKS = {REFUSAL: "Refused", FAULT: "Failed"}
_LONGEST_VALUE = 200


def render_status(device: InstalledDevice) -> str:
    policy, start = read_policy(device.policy_file), device.last_start
    node_config = policy.imposed_on(device.node_config)
    budget = DeviceBudget.of(node_config, device.state)
    spent = math.ceil(budget.spent() * 1000) / 1000
    left = (
        f"{max(0, budget.epsilon - spent):g} of dp-epsilon = {budget.epsilon:g} is left" if budget.epsilon else "none"
    )
    pins = [f"{spec} ({digest[:12]})" for spec, digest in policy.plugins.items()]
    staff = device.state / STAFF_FOLDER
    rows = {
        "Device": f"{node_config.get('device-name', 'unnamed')}, with fedflower {fedflower.__version__}",
        "Server": f"{start['server']}, last logged in to on {_when(start['time'])}" if start else "never logged in to",
        "Policy": f"{device.policy_file}{'' if device.policy_file.exists() else ' is missing, so the defaults hold'}",
        "Its own data": node_config.get("dataset"),
        "Other folders": ", ".join(policy.folders),
        "Downloads": ", ".join(policy.downloads),
        "Columns": ", ".join(policy.columns),
        "Plug-ins": ", ".join(pins),
        "Awaiting approval": ", ".join(waiting_offers(device.state, policy.plugins)),
        "Least sites": policy.least_sites,
        "Blind server": "demanded" if policy.blind_server else "left to the operator",
        "Least images": least_images(node_config),
        "Privacy budget": f"{left}; private runs have spent {spent:g}, at dp-delta = {budget.delta:g}",
        "Scores": "are sent without noise" if policy.dp_scores else "are not sent",
        "Stored": f"{counted(len(run_folders(device.state)), 'run')} in {device.state}",
        "Files for you": staff if staff.exists() else None,
        "Log": device.log.file,
    }
    return _joined(f"{name:19}{value or 'none'}" for name, value in rows.items())


@dataclass
class _Account:
    """One run's entries, added up."""

    began: datetime
    ended: datetime
    app: str = ""
    settings: list[Mapping[str, Any]] = field(default_factory=list)
    answers: Counter[str] = field(default_factory=Counter)
    array_bytes: Counter[str] = field(default_factory=Counter)
    parts: dict[str, dict[str, None]] = field(default_factory=dict)
    setbacks: Counter[tuple[str, str]] = field(default_factory=Counter)
    sent: int = 0
    received: int = 0

    def add(self, entry: Entry) -> None:
        self.ended = entry["time"]
        if entry["event"] == RUN:
            self.app = entry["app"]
            self.settings += [entry["settings"]] * (entry["settings"] not in self.settings)
        elif entry["event"] == ANSWER:
            self.answers[what := _what(entry)] += 1
            self.array_bytes[what] += sum(record["bytes"] for record in entry["arrays"].values())
            names = [name for record in entry["arrays"].values() for name in record["shapes"]]
            names += [name for record in entry["values"].values() for name in record]
            self.parts.setdefault(what, {}).update(dict.fromkeys(names))
        elif entry["event"] in _SETBACKS:
            self.setbacks[_SETBACKS[entry["event"]], entry["reason"]] += 1
        elif entry["event"] == TRAFFIC:
            self.sent, self.received = self.sent + entry["sent"], self.received + entry["received"]

    def lines(self, run: str) -> Iterator[str]:
        yield f"Run {run} ({self.app or 'unread'}), {_when(self.began)} to {_when(self.ended)}"
        before: Mapping[str, Any] = {}
        for settings in self.settings:
            changes = {
                key: settings.get(key, "default")
                for key in {**before, **settings}
                if settings.get(key) != before.get(key)
            }
            yield f"  {'Later' if before else 'Settings':10}{_pairs(changes) or 'the defaults'}"
            before = settings
        for what, count in self.answers.items():
            size = f", {in_bytes(self.array_bytes[what])} of arrays in all" if self.array_bytes[what] else ""
            yield f"  Sent      {count} x {what}{size}: {first_few(self.parts[what], 8)}"
        for (word, reason), count in self.setbacks.items():
            yield f"  {word:10}{count} x {reason}"
        yield f"  Network   {_traffic(self.sent, self.received)}"
        yield ""


def render_log(entries: Iterable[Entry]) -> str:
    accounts: dict[str, _Account] = {}
    damaged = 0
    for entry in entries:
        if entry["event"] == DAMAGED:
            damaged += 1
        else:
            accounts.setdefault(entry["run"], _Account(entry["time"], entry["time"])).add(entry)
    lines = [line for run, account in accounts.items() if run for line in account.lines(run)] or ["No run so far.", ""]
    if idle := accounts.get(""):
        lines.append(f"Logging in and asking for work: {_traffic(idle.sent, idle.received)}")
    sent, received = (sum(getattr(each, way) for each in accounts.values()) for way in ("sent", "received"))
    lines.append(f"In all: {_traffic(sent, received)}")
    return _joined(lines + [f"{counted(damaged, 'line')} of the log cannot be read."] * bool(damaged))


def render_run(entries: Iterable[Entry], start_of_id: str) -> str:
    """Each answer and refusal of one run."""
    own = [entry for entry in entries if entry["run"] and entry["run"].startswith(start_of_id)]
    if len(runs := {entry["run"] for entry in own}) != 1:
        raise InputError(f"{counted(len(runs), 'run')} in the log begin with {start_of_id!r}. `site log` lists them.")
    lines = []
    for entry in own:
        when = f"{entry['time'].astimezone():%Y-%m-%d %H:%M:%S}"
        if entry["event"] == RUN:
            lines.append(f"{when}  Settings: {_pairs(entry['settings'], None) or 'the defaults'}")
        elif entry["event"] in _SETBACKS:
            lines.append(f"{when}  {_SETBACKS[entry['event']]}: {entry['reason']}")
        elif entry["event"] == TRAFFIC:
            lines.append(f"{when}  Network: {_traffic(entry['sent'], entry['received'])}")
        elif entry["event"] == ANSWER:
            lines.append(f"{when}  Sent {_what(entry)}" + (f" in round {entry['round']}" if entry["round"] else ""))
            lines += [
                f"    {key}: {each['bytes']:,} bytes, {_pairs(each['shapes'])}" for key, each in entry["arrays"].items()
            ]
            lines += [f"    {key}: {_pairs(record, None)}" for key, record in entry["values"].items()]
    return _joined(lines)


def _what(entry: Entry) -> str:
    if "failure" in entry["values"]:
        return "the cause of a failure"
    if entry["question"] == blind.TRAIN:
        return "a masked or sealed model update"
    return f"an answer to the question {entry['question']!r}" if entry["question"] else _ANSWERS[entry["kind"]]


def _pairs(values: Mapping[str, Any], longest: int | None = _LONGEST_VALUE) -> str:
    return ", ".join(f"{key} = {str(value)[:longest]}" for key, value in values.items())


def _traffic(sent: int, received: int) -> str:
    return f"{sent:,} bytes sent, {received:,} received"


def _when(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}"


def _joined(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))
