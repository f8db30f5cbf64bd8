"""Run folders with made-up metrics, for the tests of reports."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from fedflower.config import Config
from fedflower.runs.reader import Run, load_run


def write_run(
    folder: Path,
    accuracies: Sequence[float | None] = (0.2, 0.5),
    *,
    info: dict[str, Any] | None = None,
    metrics: dict[str, Any] | None = None,
    **settings: Any,
) -> Run:
    """A run folder with a model of 1000 bytes, and 50 images trained per active client and round."""
    config = Config.parse({"num_clients": 16, "num_server_rounds": len(accuracies), **settings})
    is_gossip = config.strategy == "gossip"
    active = config.num_clients if is_gossip else config.clients_per_round or 2
    description = {
        "format_version": 1,
        "status": "finished",
        "classes": ["cat", "dog"],
        "data": {"fingerprint": "aaaa", "train_images": 160, "test_images": 40},
        **(info or {}),
    }
    lines = [
        {
            "round": number,
            "seconds": 1.5,
            "train_loss": 1 / number,
            "test_accuracy": accuracy,
            "clients": list(range(active)),
            "failed_clients": [],
            "failures": {},
            "images_trained": 50 * active,
            "bytes_per_client": 4000 if is_gossip else 2000,
            "bytes_busiest_client": 4000 if is_gossip else 2000,
            "bytes_server": 0 if is_gossip else 2000 * active,
            "bytes_total": 2000 * active,
            **(metrics or {}),
        }
        for number, accuracy in enumerate(accuracies, start=1)
    ]
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(tomli_w.dumps(config.to_dict()), "utf-8")
    (folder / "run.json").write_text(json.dumps(description))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return load_run(folder)
