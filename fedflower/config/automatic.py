"""What `auto` stands for, as far as the other keys tell. `experiment/choices.py` adds what the data and files tell."""

import math
from typing import Any

from fedflower.config.keys.data import DEVICE_DATA
from fedflower.config.keys.model import BUILT_IN_MODELS

_LEAST_PER_ROUND, _USUAL_SHARE = 10, 0.1
# docs/models.md has the measurements. BatchNorm lets a trained model take far larger steps.
_USUAL_RATES = {"sgd": 0.1, "adamw": 1e-3}
_FINE_TUNING_RATES = {"sgd": 1e-3, "adamw": 2e-5}
_LORA_RATES = {"sgd": 3e-3, "adamw": 1e-4}
_BATCHNORM_LORA_RATES = {"sgd": 0.01, "adamw": 5e-4}
_BATCHNORM_RATES = {"sgd": 0.03, "adamw": 1e-3}
_FROZEN_BATCHNORM_RATES = {"sgd": 1e-3, "adamw": 5e-5}
_LARGEST_ADAMW_RATE = 1e-3


def automatic_values(config: Any) -> dict[str, Any]:
    """The values, by attribute, of the keys that are left at `auto`."""
    optimizer = config.optimizer
    if config.is_auto("optimizer"):
        has_sgd_rate = not config.is_auto("learning-rate") and config.learning_rate > _LARGEST_ADAMW_RATE
        optimizer = "adamw" if fine_tunes(config) and not (config.momentum or has_sgd_rate) else "sgd"
    # The images' own mean is neither private, nor known to a server that has none.
    measured = "dataset" if config.dp_level == "none" and config.dataset != DEVICE_DATA else "half"
    rates = _LORA_RATES if config.train_only == "lora" else _FINE_TUNING_RATES
    rates = rates if fine_tunes(config) else _USUAL_RATES
    return {
        "fraction_train": min(1.0, max(_USUAL_SHARE, _LEAST_PER_ROUND / config.num_clients)),
        "normalization": "model" if _is_trained_timm(config) else measured,
        "optimizer": optimizer,
        "learning_rate": rates[optimizer],
        # A ridge head holds only for the statistics under which it was fitted.
        "batchnorm_statistics": "average" if config.head_start == "random" else "frozen",
        "consensus_step": _consensus_step(config),
    }


def _consensus_step(config: Any) -> float:
    """docs/results.md has the measurements. A larger step wins short runs, but is unsteady in long ones."""
    steps = {"sign": 0.7, "top-k": math.sqrt(config.top_k_share)}
    if config.compression not in steps:
        return 0.0
    is_ring = config.topology == "ring" and config.gossip_steps == 1
    return min(1.0, round((1.5 if is_ring else 1) * steps[config.compression], 6))


def rate_with_batchnorm(config: Any) -> float:
    """The rate for fine-tuning a model that has BatchNorm layers."""
    if config.train_only == "lora":
        return _BATCHNORM_LORA_RATES[config.optimizer]
    is_frozen = config.batchnorm_statistics == "frozen"
    return (_FROZEN_BATCHNORM_RATES if is_frozen else _BATCHNORM_RATES)[config.optimizer]


def fine_tunes(config: Any) -> bool:
    """The built-in models learn at the usual rates from any start, and so does a head on frozen features."""
    is_trained = _is_trained_timm(config) or (config.init_weights and config.model not in BUILT_IN_MODELS)
    return bool(is_trained or config.head_start != "random") and config.train_only != "head"


def _is_trained_timm(config: Any) -> bool:
    is_timm = config.model not in BUILT_IN_MODELS and ":" not in config.model
    return is_timm and bool(config.pretrained or config.init_weights)
