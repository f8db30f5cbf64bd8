"""What `auto` stands for, as far as the other keys tell. `experiment/choices.py` adds what the data and files tell."""

from typing import Any

from fedflower.config.keys.data import DEVICE_DATA
from fedflower.config.keys.model import BUILT_IN_MODELS

_LEAST_PER_ROUND, _USUAL_SHARE = 10, 0.1
# docs/models.md has the measurements. BatchNorm lets a trained model take far larger steps.
_USUAL_RATES = {"sgd": 0.1, "adamw": 1e-3}
_FINE_TUNING_RATES = {"sgd": 1e-3, "adamw": 2e-5}
BATCHNORM_RATES = {"sgd": 0.03, "adamw": 1e-3}
_LARGEST_ADAMW_RATE = 1e-3


def automatic_values(config: Any) -> dict[str, Any]:
    """The values, by attribute, of the keys that are left at `auto`."""
    optimizer = config.optimizer
    if config.is_auto("optimizer"):
        has_sgd_rate = not config.is_auto("learning-rate") and config.learning_rate > _LARGEST_ADAMW_RATE
        optimizer = "adamw" if fine_tunes(config) and not (config.momentum or has_sgd_rate) else "sgd"
    # The images' own mean is neither private, nor known to a server that has none.
    measured = "dataset" if config.dp_level == "none" and config.dataset != DEVICE_DATA else "half"
    return {
        "fraction_train": min(1.0, max(_USUAL_SHARE, _LEAST_PER_ROUND / config.num_clients)),
        "normalization": "model" if _is_trained_timm(config) else measured,
        "optimizer": optimizer,
        "learning_rate": (_FINE_TUNING_RATES if fine_tunes(config) else _USUAL_RATES)[optimizer],
    }


def fine_tunes(config: Any) -> bool:
    """The built-in models learn at the usual rates from any start, and so does a head on frozen features."""
    is_trained = _is_trained_timm(config) or (config.init_weights and config.model not in BUILT_IN_MODELS)
    return bool(is_trained) and config.train_only == "all"


def _is_trained_timm(config: Any) -> bool:
    is_timm = config.model not in BUILT_IN_MODELS and ":" not in config.model
    return is_timm and bool(config.pretrained or config.init_weights)
