"""What a stored run has spent. Its run.json may be behind the ledger, or may leave out the copies of an image."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.privacy.ledger import LEDGER_FILE, read_ledger
from fedflower.privacy.statement import statement


def spent(
    folder: Path, config: Config, info: dict[str, Any], partition: Callable[[], list[list[int]] | None]
) -> dict[str, Any] | None:
    """The result is None for a run that is not private, or has yet to open its ledger."""
    stored, count_epsilon = info.get("privacy", {}), info.get("count_epsilon", 0.0)
    if config.dp_level == "none" or not (stored or (folder / LEDGER_FILE).exists()):
        return None
    has_copies = config.dp_level == "image" and stored.get("most_copies", 1) > 1
    if info["status"] == "finished" and (not has_copies or "epsilon_of_one_copy" in stored):
        return stored | ({"exact_counts": True} if config.dp_level == "image" and not count_epsilon else {})
    if not has_copies and not (folder / LEDGER_FILE).exists():
        return stored | {"epsilon": config.dp_epsilon}  # no run spends more
    dealt = {client: np.array(rows, np.int64) for client, rows in enumerate((has_copies and partition()) or ())}
    if has_copies and not dealt:
        raise InputError(f"{folder / 'partition.json'} is missing, so what the run has spent is unknown. Restore it.")
    stated = statement(config, read_ledger(folder), count_epsilon, dealt)
    return stated | {"most_copies": stored.get("most_copies", 1)}
