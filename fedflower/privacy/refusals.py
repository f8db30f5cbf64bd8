"""Settings under which a guarantee would not hold."""

from collections.abc import Sequence

import numpy as np

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.config.keys.data import AUTO_RANGE
from fedflower.data import Dataset
from fedflower.data.pixels import USUAL_RANGES


def check_settings(config: Config, trains_batchnorm: bool, rule_is_private: bool) -> None:
    if config.dp_level == "none":
        return
    level = f"dp-level = {config.dp_level}"
    if trains_batchnorm:
        raise InputError(
            f"{level} cannot protect the BatchNorm layers of {config.model}, whose statistics mix images and get no "
            "noise. Set train-only = head or lora, or batchnorm-statistics = frozen, or choose a model without them."
        )
    if config.head_start == "ridge" and not config.is_ridge:
        raise InputError(
            f"{level} cannot pay for head-start = ridge and for training from one budget. Run strategy = ridge first, "
            "and give its model.safetensors as init-weights. The epsilons of the two runs add up."
        )
    if config.dp_level == "image" and not rule_is_private:
        raise InputError(
            f"local-rule = {config.local_rule} reads the images outside the private step, so {level} would not hold. "
            "Use plain or fedprox. A rule of your own that only calls `super().gradients` can declare `private = True`."
        )
    if config.dp_level == "image" and config.loss == "balanced":
        raise InputError(f"loss = balanced counts a client's labels without noise, so {level} would not hold.")
    if config.dp_level == "image" and config.precision == "bf16":
        raise InputError(f"{level} clips in full precision. Set precision = float32.")


def check_scaling(config: Config, dataset: Dataset) -> None:
    if config.dp_level != "none" and config.pixel_range == AUTO_RANGE and dataset.pixel_range not in USUAL_RANGES:
        raise InputError(
            f"pixel-range = auto is measured on the images, which dp-level = {config.dp_level} does not cover. "
            "Set it to the values for black and white, as LOW,HIGH."
        )


def most_copies(rows: Sequence[np.ndarray]) -> int:
    """How often the image that is dealt most often is dealt."""
    return int(np.bincount(np.concatenate(rows).astype(np.int64)).max(initial=1)) if rows else 1


def check_copies(config: Config, rows: Sequence[np.ndarray]) -> None:
    if config.dp_level != "none" and (copies := most_copies(rows)) > 1:
        raise InputError(
            f"The split deals some images up to {copies} times, and dp-level = {config.dp_level} would protect those "
            "less than it says. Set dirichlet-disjoint = true, which deals each once."
        )


def check_classes(config: Config, classes: Sequence[str]) -> None:
    """`classes` are those that the server knows by itself."""
    if config.dp_level != "none" and not classes:
        raise InputError(
            f"dp-level = {config.dp_level} cannot take the classes from the devices, since the name of a rare class "
            "would give its images away. List them, as in --set classes=cat,dog."
        )
