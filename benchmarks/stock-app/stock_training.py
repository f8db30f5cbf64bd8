"""Local training as an ordinary PyTorch program does it. All baselines use this."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models import resnet18

State = dict[str, Tensor]


@cache
def read_job(folder: str) -> dict[str, Any]:
    return json.loads(Path(folder, "job.json").read_text())


@cache
def _data(folder: str) -> tuple[Tensor, Tensor]:
    with np.load(Path(folder, "clients.npz")) as arrays:
        return torch.from_numpy(arrays["images"]), torch.from_numpy(arrays["labels"])


@cache
def build_model(name: str) -> nn.Module:
    if name == "resnet18-gn":
        return resnet18(num_classes=10, norm_layer=lambda channels: nn.GroupNorm(2, channels))
    convolutions = [nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    classifier = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    return nn.Sequential(*convolutions, nn.Flatten(), *classifier)


def mixed(states: list[State], weights: list[float]) -> State:
    total = {key: value * weights[0] for key, value in states[0].items()}
    for state, weight in zip(states[1:], weights[1:], strict=True):
        for key, value in state.items():
            total[key].add_(value, alpha=weight)
    return total


def client_data(folder: str, client: int) -> tuple[Tensor, Tensor]:
    images, labels = _data(folder)
    return ((images[client].permute(0, 3, 1, 2) / 255 - 0.5) / 0.25).contiguous(), labels[client]


def train(folder: str, client: int, state: State) -> State:
    job, (inputs, targets) = read_job(folder), client_data(folder, client)
    model = build_model(job["model"])
    model.load_state_dict(state)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.001)
    for _ in range(job["local-epochs"]):
        for batch in torch.randperm(len(targets)).split(job["batch-size"]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch]), targets[batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 10)
            optimizer.step()
    return model.state_dict()
