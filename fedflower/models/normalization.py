"""The pixel mean and standard deviation with which a run's first weights were trained."""

import numpy as np

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data.dataset import Channels
from fedflower.models.names import timm_name, timm_weights
from fedflower.models.provenance import provenance_of


def published_normalization(config: Config) -> tuple[Channels, Channels]:
    if provenance := provenance_of(config):
        return provenance.normalization.mean, provenance.normalization.std
    if not (name := timm_name(config.model)):
        raise InputError(
            f"normalization = model needs one of timm's models, and model = {config.model!r} is not one. "
            "Set normalization = dataset, half or imagenet."
        )
    published = timm_weights(name)
    return _per_channel(published.mean), _per_channel(published.std)


def normalization_notes(config: Config, mean: Channels, std: Channels) -> list[str]:
    """A warning if the run starts from trained weights, and scales pixels in another way than their training did."""
    is_own = provenance_of(config) is not None
    if not (is_own or (timm_name(config.model) and (config.pretrained or config.init_weights))):
        return []
    own = published_normalization(config)
    if np.allclose(own, (mean, std), atol=0.005):
        return []
    weights = f"The weights in {config.init_weights}" if is_own else f"The published weights of {config.model}"
    return [
        f"{weights} were trained on pixels with {_described(*own)}, but "
        f"normalization = {config.normalization} gives {_described(mean, std)}. To use theirs, set "
        "normalization = model."
    ]


def _per_channel(values: tuple[float, ...]) -> Channels:
    red, green, blue = np.resize(values, 3).tolist()
    return red, green, blue


def _described(mean: Channels, std: Channels) -> str:
    return "mean ({}) and std ({})".format(*(", ".join(f"{value:.3g}" for value in values) for values in (mean, std)))
