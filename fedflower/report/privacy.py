"""The privacy page: what a run promises, by which means, at what cost, and what it leaves uncovered."""

from collections.abc import Sequence
from typing import Any

from fedflower.config import keys_where
from fedflower.privacy.wording import rounded_up, shortfalls, what_the_server_sees
from fedflower.report.groups import Group
from fedflower.report.table import Cell, Column, Table, count, percent
from fedflower.report.verdict import scores_of, shared_metric

_PRIVACY_KEYS = keys_where(lambda key: key.owner == "privacy")
_NUMBERS = {
    "budget": "Budget",
    "count_epsilon": "Epsilon of the count",
    "delta": "Delta",
    "clip": "Clip",
    "noise_multiplier": "Noise multiplier",
    "sampling_rate": "Sampling rate",
}
_LEVELS = {
    "image": {
        "Unit protected": "One training image of one site, with its label: whether it is there or not.",
        "Against whom": "The server, the other sites, and anyone who gets a model, at any round.",
        "Mechanism": "DP-SGD at each site. Each step takes a Poisson sample of the images, clips each image's "
        "gradient, and adds Gaussian noise to the sum. The choice of sites earns no discount.",
        "Sizes": "The sampling rate, the steps, the divisor and the noise follow each site's count of images, with "
        "discrete Laplace noise. The count's epsilon is part of what is spent.",
        "Not covered: timing and refusals": "The server sees how long a site takes, and hears the cause when a site "
        "cannot take part. A site's losses, classes, pixel statistics and a plain hash of its data do not leave it.",
    },
    "client": {
        "Unit protected": "All training images of one client: whether it takes part or not.",
        "Against whom": "The other clients, and anyone who gets a global model. Not the server, which sees each "
        "update.",
        "Mechanism": "DP-FedAvg. The server takes a Poisson sample of the clients, clips each update, adds Gaussian "
        "noise to the sum, and divides by the expected number. A dropout changes neither the noise nor the divisor.",
        "Not covered: the server's records": "The guarantee needs the sample to stay secret, and metrics.jsonl, the "
        "log and this report tell who took part. They also hold sizes and kept client models. Share the "
        "global model alone. A run that stops for want of a quorum tells how many answered.",
    },
}
_RIDGE = (
    "Each site releases the sums of its images' features once, with Gaussian noise. Every feature has unit length, so "
    "nothing is clipped, and the noise does not depend on the site's size."
)
_SHARED = {
    "Accountant": "Rényi differential privacy, by Google's dp-accounting. A round is paid for before it starts, and "
    "again if it runs again. The noise and the sampling start from the operating system's randomness, so no run "
    "repeats.",
    "Not covered: held-out images": "Test and validation images are scored without noise, and the choice of the best "
    "model tells of them. The guarantee is for the training images that remain.",
    "Not covered: other runs": "Each run has a budget of its own. Several seeds, a sweep, and the tuning of "
    "fedflower recommend each spend it again. Only a budget in a device's node config holds over all runs.",
    "Not covered: the machines": "Whoever starts a run executes code on any device that runs plain flower-supernode. "
    "The noise is made of floating-point numbers, from a generator that is not cryptographic.",
}


def privacy_facts(groups: Sequence[Group]) -> dict[str, str]:
    runs = [run for group in groups for run in group.runs if run.info.get("privacy")]
    levels, facts = sorted({run.config.dp_level for run in runs}), dict[str, str]()
    for level in levels:
        facts |= {name + f" ({level} level)" * (len(levels) > 1): text for name, text in _LEVELS[level].items()}
    if all(run.config.is_ridge for run in runs):
        facts = {name: _RIDGE if name == "Mechanism" else text for name, text in facts.items() if name != "Sizes"}
    elif any(run.config.is_ridge for run in runs):
        facts["Mechanism of a ridge head"] = _RIDGE
    for privacy in sorted((run.info["privacy"] for run in runs), key=lambda each: each["most_copies"]):
        facts |= {f"Not covered: {topic}": text for topic, text in shortfalls(privacy).items()}
    if not any(run.info.get("count_epsilon") for run in runs):
        facts = {name: text for name, text in facts.items() if not name.startswith("Sizes")}
    if any(run.info.get("simulated") for run in runs):
        facts["Not covered: a simulation"] = (
            "One machine holds all images, and the run folder has the split and its labels."
        )
    return _what_the_server_saw(groups) | (facts | _SHARED if runs else {})


def _what_the_server_saw(groups: Sequence[Group]) -> dict[str, str]:
    """An open simulation has no server to hide from."""
    texts = {}
    for group in groups:
        for run in (run for run in group.runs if run.info.get("blind") or not run.info.get("simulated")):
            text = what_the_server_sees(
                bool(run.info.get("blind")), run.traits.uses_graph, run.info.get("why_open", "")
            )
            texts["What the server sees" + f" ({group.label})" * (len(groups) > 1)] = text
    return texts


def privacy_table(groups: Sequence[Group]) -> Table:
    columns = [
        Column("Setting", "setting"),
        Column("Unit", "level"),
        Column("Epsilon spent", "epsilon", lambda value: rounded_up(value, 4)),
        *(Column(heading, name, "{:.4g}".format) for name, heading in _NUMBERS.items()),
        Column("Steps", "steps", count),
        Column("Test score, %", "score", percent),
        Column("Without privacy, %", "score_without_privacy", percent),
        Column("Cost, points", "cost", percent),
    ]
    rows: list[Sequence[Cell]] = []
    plain = {_task(g): g for g in reversed(groups) if g.config.dp_level == "none" and g.accuracy()}
    for group in groups:
        if spent := [run.info["privacy"] for run in group.runs if run.info.get("privacy")]:
            most: dict[str, Any] = max(spent, key=lambda each: each["epsilon"])
            facts = (group.label, most["level"], *map(most.get, ("epsilon", *_NUMBERS, "steps")))
            rows.append((*facts, *_cost(group, plain.get(_task(group)))))
    caption = (
        "The numbers are those of the client that spends most. Any Rényi accountant can check the epsilon of its "
        "steps, to which that of the count is added. The cost is against a run in this report that differs only in "
        "privacy."
    )
    return Table(columns, rows, caption)


def _task(group: Group) -> tuple[object, ...]:
    return tuple(item for item in group.settings.items() if item[0] not in _PRIVACY_KEYS)


def _cost(private: Group, twin: Group | None) -> tuple[Cell, Cell, Cell]:
    if not private.accuracy() or twin is None:
        return private.score(shared_metric(private)), None, None
    with_privacy, without = scores_of(private, twin)
    return with_privacy, without, without.mean - with_privacy.mean
