"""One round's CKA as heat maps, CSV and JSON."""

from pathlib import Path
from typing import Any

import numpy as np

from fedflower.analysis.cka_rounds import RoundSimilarity
from fedflower.report.files import csv_bytes, figure_bytes
from fedflower.report.heat_maps import clients_figure, layers_figure
from fedflower.runs.atomic import json_bytes
from fedflower.runs.outputs import write_outputs


def write_similarity(folder: Path, similarity: RoundSimilarity, last_round: int) -> None:
    """Write round-R-layers and round-R-clients, each as PNG and CSV, and round-R.json with the numbers of both.

    R has as many digits as `last_round`, so that the files, and the report's maps, are in order.
    """
    stem = f"round-{similarity.round:0{len(str(last_round))}}"
    clients = [str(client) for client in similarity.clients]
    models = [*clients, "server"]
    layers = layers_figure(similarity.round, similarity.against_server, clients, similarity.layers)
    files = {
        f"{stem}.json": json_bytes(summary(similarity)),
        f"{stem}-layers.png": figure_bytes(layers),
        f"{stem}-clients.png": figure_bytes(clients_figure(similarity.round, similarity.between_models, models)),
    }
    for name, rows, columns, values in (
        ("layers", clients, similarity.layers, similarity.against_server),
        ("clients", models, models, similarity.between_models),
    ):
        lines = ([row, *numbers] for row, numbers in zip(rows, _or_none(values), strict=True))
        files[f"{stem}-{name}.csv"] = csv_bytes(["client", *columns], lines)
    write_outputs(folder, files, (f"{stem}.json", b'"against_server"'))


def summary(similarity: RoundSimilarity) -> dict[str, Any]:
    """The results as JSON values, with null for what is undefined."""
    plain = ("round", "batches", "batch_size", "clients", "absent_clients", "layers")
    numbers = ("overall", "among_clients", "against_server", "between_models")
    return {name: getattr(similarity, name) for name in plain} | {
        name: _or_none(getattr(similarity, name)) for name in numbers
    }


def _or_none(values: np.ndarray | float) -> Any:
    return np.where(np.isnan(values), np.array(None), values).tolist()
