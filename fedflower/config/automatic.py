"""What `auto` stands for, as far as the other keys tell. `experiment/choices.py` adds what the data and files tell."""

from typing import Any

from fedflower.config.keys.data import DEVICE_DATA
from fedflower.config.keys.model import BUILT_IN_MODELS

_LEAST_PER_ROUND, _USUAL_SHARE = 10, 0.1
# By optimizer, and by whether trained weights are fine-tuned. docs/models.md has the measurements.
_RATES = {("sgd", False): 0.1, ("sgd", True): 0.01, ("adamw", False): 1e-3, ("adamw", True): 1e-4}
_LARGEST_ADAMW_RATE = 1e-3


def automatic_values(config: Any) -> dict[str, Any]:
    """By attribute. They apply to the keys that are left at `auto`."""
    is_timm = config.model not in BUILT_IN_MODELS and ":" not in config.model
    is_trained = bool(config.init_weights) or (is_timm and config.pretrained)
    # The built-in models learn at SGD's usual rate from any start, and so does a head on frozen features.
    fine_tunes = is_trained and config.model not in BUILT_IN_MODELS and config.train_only == "all"
    optimizer = config.optimizer
    if config.is_auto("optimizer"):
        has_sgd_rate = not config.is_auto("learning-rate") and config.learning_rate > _LARGEST_ADAMW_RATE
        optimizer = "adamw" if fine_tunes and not (config.momentum or has_sgd_rate) else "sgd"
    # The images' own mean is neither private, nor known to a server that has none.
    measured = "dataset" if config.dp_level == "none" and config.dataset != DEVICE_DATA else "half"
    return {
        "fraction_train": min(1.0, max(_USUAL_SHARE, _LEAST_PER_ROUND / config.num_clients)),
        "normalization": "model" if is_timm and is_trained else measured,
        "optimizer": optimizer,
        "learning_rate": _RATES[optimizer, fine_tunes],
    }
