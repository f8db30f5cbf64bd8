"""The two papers' test accuracies on CIFAR-10, in %, and the settings that each belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedflower.config import Scalar
from fedflower.report.settings import Settings, show_setting
from fedflower.strategies import FedAvg, Gossip

MODES_PAPER = "Which mode is better for federated learning? Centralized or Decentralized"
TRANSFORMERS_PAPER = "The Prospect of Enhancing Large-Scale Heterogeneous Federated Learning with Transformers"

Recipe = Mapping[str, Scalar | tuple[Scalar, ...]]
"""The value, or the values, that each setting may have."""

_TRAINING_IMAGES, _TEST_IMAGES = 50_000, 10_000
_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
# Another method is no near miss.
_METHOD_KEYS = ("strategy", "local-rule", "model", "server-optimizer", "aggregator", "compression", "dp-level")
_CIFAR10: Recipe = {
    "dataset": ("cifar10", "uoft-cs/cifar10"), "image-size": (0, 32), "eval-samples": 0, "dropout-rate": 0,
    "substitution": 0, "aggregator": "mean", "compression": "none", "local-steps": 0,
    "validation-share": 0, "dp-level": "none", "loss": "cross-entropy", "train-only": "all",
    "size-skew": 0, "feature-skew": 0, "left-out-clients": "",
}  # fmt: skip

_PLAIN_SERVER: Recipe = {"server-optimizer": "none", "server-learning-rate": (0, 1)}

_MODES_RECIPE: Recipe = {
    **_CIFAR10, "model": "resnet18-gn", "init-weights": "", "input-size": (0, 32), "normalization": "dataset",
    "partition": "dirichlet", "dirichlet-alpha": 0.1, "dirichlet-disjoint": False, "num-server-rounds": 1000,
    "augment": "crop-flip", "optimizer": "sgd", "learning-rate": 0.1, "lr-schedule": "exponential", "lr-decay": 0.998,
    "momentum": 0, "weight-decay": 0.001, "clip-norm": 10, "local-rule": "plain",
}  # fmt: skip
# Clients, local epochs and batch size.
_TABLE_4_COLUMNS = ((100, 5, 40), (100, 20, 80), (200, 5, 40), (200, 20, 80), (500, 5, 40), (500, 20, 40))
_TABLE_4 = {
    "DFedAvg ring": ((59.20, 0.15), (46.65, 0.17), (50.14, 0.17), (50.70, 0.12), (41.19, 0.14), (45.20, 0.11)),
    "FedAvg-3": ((67.71, 0.48), (68.96, 0.26), (67.06, 0.33), (66.66, 0.41), (63.33, 0.24), (62.72, 0.47)),
    "FedAvg-6": ((74.17, 0.35), (73.63, 0.39), (73.08, 0.31), (72.00, 0.27), (68.05, 0.54), (67.50, 0.34)),
    "DFedAvg grid": ((73.27, 0.19), (73.45, 0.11), (67.70, 0.09), (68.60, 0.17), (58.20, 0.39), (59.36, 0.17)),
    "FedAvg-5": ((73.13, 0.37), (72.97, 0.33), (71.95, 0.26), (70.84, 0.35), (67.10, 0.38), (66.27, 0.55)),
    "FedAvg-10": ((75.48, 0.44), (75.03, 0.29), (73.97, 0.18), (73.39, 0.57), (71.06, 0.27), (70.44, 0.41)),
    "DFedAvg exp": ((76.54, 0.11), (76.12, 0.08), (74.05, 0.12), (74.43, 0.15), (67.28, 0.12), (68.11, 0.13)),
    "FedAvg-log m": ((75.26, 0.42), (74.42, 0.36), (74.11, 0.29), (73.93, 0.22), (70.04, 0.28), (69.55, 0.34)),
    "FedAvg-2 log m": ((77.19, 0.17), (76.09, 0.23), (75.57, 0.26), (74.86, 0.17), (71.61, 0.34), (71.49, 0.28)),
}
# Clients, each with 100 images, 5 epochs and batches of 40.
_TABLE_5_COLUMNS = (300, 350, 400, 450, 500)
_TABLE_5 = {
    "DFedAvg full": (67.86, 69.90, 70.94, 72.10, 73.12),
    "DFedAvg exp": (64.64, 65.85, 66.23, 67.04, 67.28),
    "DFedAvg grid": (57.28, 58.14, 59.11, 58.31, 58.20),
    "DFedAvg ring": (43.68, 44.54, 43.56, 42.01, 41.19),
}

_TRANSFORMERS_RECIPE: Recipe = {
    **_CIFAR10, **_PLAIN_SERVER, "strategy": FedAvg.name,
    "pretrained": True, "init-weights": "", "input-size": (0, 224),
    "normalization": "half", "partition": "labels", "labels-per-client": 4, "num-server-rounds": 100,
    "local-epochs": 1, "batch-size": 32, "augment": "resized-crop", "lr-schedule": "cosine", "warmup-steps": 100,
    "schedule-rounds": (0, 100), "clip-norm": 1, "keep-optimizer": True,
}  # fmt: skip
_VIT: Recipe = {
    "model": ("vit-small", "vit_small_patch16_224.augreg_in1k"), "optimizer": "adamw", "learning-rate": 1e-5,
    "weight-decay": 0.05, "local-rule": "plain",
}  # fmt: skip
_RESNET: Recipe = {
    "model": ("resnet50", "resnet50.a1_in1k", "resnet50.tv_in1k"), "optimizer": "sgd", "learning-rate": 0.03,
    "momentum": 0.9, "weight-decay": 0, "local-rule": "plain",
}  # fmt: skip
_MOON: Recipe = {**_RESNET, "local-rule": "moon", "moon-mu": 5, "moon-temperature": 0.5}
_FEDALA: Recipe = {
    **_RESNET, "local-rule": "fedala", "fedala-layers": 1, "fedala-share": 1, "fedala-eta": 1, "fedala-threshold": 0.05,
}  # fmt: skip
_TRANSFORMERS_COLUMNS = (10, 20, 50, 100)
# Name, recipe, images per client (0 is an equal share of all), and the accuracy for each number of clients.
_TRANSFORMERS_ROWS = (
    ("ViT, S1", _VIT, 0, (96.72, 95.68, 94.22, 90.64)),
    ("ViT, S2(500)", _VIT, 500, (82.68, 86.20, 89.47, 90.64)),
    ("ViT, S2(1000)", _VIT, 1000, (90.01, 92.28, 94.22, 94.40)),
    ("ResNet, S1", _RESNET, 0, (93.97, 91.78, 78.67, 49.42)),
    ("ResNet, S2(500)", _RESNET, 500, (53.72, 48.87, 49.36, 49.42)),
    ("ResNet, S2(1000)", _RESNET, 1000, (78.47, 79.09, 78.67, 78.18)),
    ("ResNet with MOON, S1", _MOON, 0, (94.37, 90.46, 83.01, 42.42)),
    ("ResNet with FedALA, S1", _FEDALA, 0, (95.67, 91.81, 79.53, 49.68)),
)


@dataclass(frozen=True)
class Published:
    percent: float
    spread: float | None
    paper: str
    entry: str
    difference: str = ""
    """How the run departs from the paper's settings, if it does."""


def nearest_published(settings: Settings, info: Mapping[str, Any]) -> Published | None:
    """The paper's figure, also for a local CIFAR-10 and where one setting differs. `info` is the run.json."""
    notes, data = [], info.get("data") or {}
    shape = (tuple(info["classes"]), data.get("train_images"), data.get("test_images"), info.get("image_size"))
    if not _follows(settings, {"dataset": _CIFAR10["dataset"]}):
        if shape != (_CLASSES, _TRAINING_IMAGES, _TEST_IMAGES, 32):
            return None
        settings = {**settings, "dataset": "cifar10"}
        notes.append("The data is a local copy with CIFAR-10's classes and sizes, whose pixels and order may differ.")
    if found := published_for(settings):
        return replace(found, difference=" ".join(notes))
    recipes = (_MODES_RECIPE, *({**_TRANSFORMERS_RECIPE, **recipe} for _, recipe, *_ in _TRANSFORMERS_ROWS))
    for key, allowed in (pair for recipe in recipes for pair in recipe.items() if pair[0] not in _METHOD_KEYS):
        value = allowed[0] if isinstance(allowed, tuple) else allowed
        if key in settings and (found := published_for({**settings, key: value})):
            notes.append(f"Not the paper's setting: {key} is {show_setting(settings[key])}, not {show_setting(value)}.")
            return replace(found, difference=" ".join(notes))
    return None


def published_for(settings: Settings) -> Published | None:
    if _follows(settings, _MODES_RECIPE):
        return _from_modes_paper(settings)
    if _follows(settings, _TRANSFORMERS_RECIPE):
        return _from_transformers_paper(settings)
    return None


def _follows(settings: Settings, recipe: Recipe) -> bool:
    return all(settings.get(key) in (value if isinstance(value, tuple) else (value,)) for key, value in recipe.items())


def _has_images(settings: Settings, per_client: int) -> bool:
    share = _TRAINING_IMAGES // int(settings["num-clients"])
    return (settings["samples-per-client"] or share) == (per_client or share)


def _from_modes_paper(settings: Settings) -> Published | None:
    clients = int(settings["num-clients"])
    if settings["strategy"] == FedAvg.name and _follows(settings, _PLAIN_SERVER):
        log = (clients - 1).bit_length()
        sampled = settings["clients-per-round"]
        row = "FedAvg-" + {log: "log m", 2 * log: "2 log m"}.get(int(sampled), str(sampled))
    elif settings["strategy"] == Gossip.name and settings["gossip-steps"] == 1:
        # The paper requires a symmetric graph and cites a directed one, so either may be meant.
        row = f"DFedAvg {'exp' if settings['topology'] == 'exp-directed' else settings['topology']}"
    else:
        return None
    column = (clients, int(settings["local-epochs"]), int(settings["batch-size"]))
    if row in _TABLE_4 and column in _TABLE_4_COLUMNS and _has_images(settings, 0):
        return Published(*_TABLE_4[row][_TABLE_4_COLUMNS.index(column)], MODES_PAPER, f"Table 4, {row}")
    if row in _TABLE_5 and clients in _TABLE_5_COLUMNS and column[1:] == (5, 40) and _has_images(settings, 100):
        return Published(_TABLE_5[row][_TABLE_5_COLUMNS.index(clients)], None, MODES_PAPER, f"Table 5, {row}")
    return None


def _from_transformers_paper(settings: Settings) -> Published | None:
    clients = int(settings["num-clients"])
    if clients in _TRANSFORMERS_COLUMNS and settings["clients-per-round"] == clients:
        for name, recipe, images, accuracies in _TRANSFORMERS_ROWS:
            if _follows(settings, recipe) and _has_images(settings, images):
                return Published(accuracies[_TRANSFORMERS_COLUMNS.index(clients)], None, TRANSFORMERS_PAPER, name)
    return None
