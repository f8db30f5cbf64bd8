"""The trained models that `recommend` compares, and of which `audit` takes the first that it can get."""

from fedflower.config.automatic import fine_tunes
from fedflower.studies.recommend.question import Question

BACKBONES = ("dinov2-small", "resnet18.a1_in1k", "efficientnet-b0")
BACKBONE_SIZE = 224
SMALLEST_PHOTO = 32
"""Smaller images are nothing like those that a backbone has learnt from."""


def backbones_for(question: Question) -> tuple[str, ...]:
    """A model that the user names is the only one, and none unless it has trained weights."""
    config = question.sites_only().config()
    if "model" in question.given or config.init_weights or not config.pretrained:
        return (config.model,) if fine_tunes(config) or question.config().is_ridge else ()
    if config.dataset == "digits" or 0 < config.image_size < SMALLEST_PHOTO:
        return (config.model,) if question.config().is_ridge else ()
    return BACKBONES
