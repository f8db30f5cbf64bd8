"""Small run folders on digits, written without Flower."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
import typer
from safetensors.torch import save
from torch import Tensor, nn
from typer.testing import CliRunner, Result

from fedflower.config import Config, Scalar
from fedflower.data import Split, load_dataset, split_clients
from fedflower.models.architectures import Architecture
from fedflower.models.weights import initial_model
from fedflower.runs.atomic import write_bytes, write_json
from fedflower.runs.folder import kept_model_file, write_config
from fedflower.runs.reader import FORMAT_VERSION


def write_run(folder: Path, kept: Mapping[int, Sequence[int]] | None = None, **settings: Scalar) -> Path:
    """A briefly trained model. `kept` gives each kept round's clients, whose models are noisy copies of it."""
    kept = kept or {}
    config = Config.parse({"num-clients": 4, "device": "cpu", "keep-rounds": list(kept), **settings})
    dataset = load_dataset(config)
    model = initial_model(config, Architecture.of(config, len(dataset.classes), dataset.image_size))
    images, labels = as_inputs(dataset.train, range(256))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(12):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    write_config(folder, config)
    save_model(model, folder / "model.safetensors")
    noise = torch.Generator().manual_seed(0)
    for number, clients in kept.items():
        save_model(model, kept_model_file(folder, number))
        for client in clients:
            own = copy.deepcopy(model)
            for weight in own.parameters():
                weight.data += 0.05 * torch.randn(weight.shape, generator=noise)
            save_model(own, kept_model_file(folder, number, client))
    write_json(folder / "partition.json", {"clients": [rows.tolist() for rows in split_clients(config, dataset)]})
    info = {
        "format_version": FORMAT_VERSION,
        "status": "finished",
        "simulated": True,
        "classes": dataset.classes,
        "normalization": {"mean": [0.5] * 3, "std": [0.5] * 3},
        "image_size": dataset.image_size,
        "input_size": dataset.image_size,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "data": {"fingerprint": dataset.fingerprint},
    }
    write_json(folder / "run.json", info)
    return folder


def save_model(model: nn.Module, file: Path) -> None:
    write_bytes(file, save(model.state_dict()))


def as_inputs(split: Split, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Images normalised as these runs have them, and their labels."""
    images = torch.tensor(split.images[list(rows)]).permute(0, 3, 1, 2) / 127.5 - 1
    return images, torch.tensor(split.labels[list(rows)])


def invoke(command: Callable[..., None], *arguments: object) -> Result:
    app = typer.Typer(rich_markup_mode=None)
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
