"""A client's answers in a survey."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedflower.base.errors import InputError
from fedflower.client import audit_answers
from fedflower.client.comparison import compare
from fedflower.client.site_images import SiteImages
from fedflower.models.architectures import Architecture
from fedflower.models.names import timm_name
from fedflower.protocol import survey
from fedflower.strategies.transport.records import configs_in
from fedflower.training.image_speed import forward_seconds


def _request(images: SiteImages) -> str:
    return str(configs_in(images.visit.content)["config"][survey.REQUEST])


def _facts(images: SiteImages) -> dict[str, Any]:
    job, models = images.job, survey.Describe.model_validate_json(_request(images)).models
    # Any other name could be code, which only the run's own settings may bring.
    if not all(name == job.config.model or timm_name(name) for name in models):
        raise InputError("A device times only the run's model and those of timm.")
    shapes = (Architecture.of(job.config.replace(model=name, input_size=0), 2, job.image_size) for name in models)
    own = images.worker.network.architecture
    seconds = [forward_seconds(own if each.name == own.name else each, images.worker.network.device) for each in shapes]
    return {
        "training_images": np.bincount(images.split.labels[images.rows], minlength=len(job.classes)),
        "held_out_images": len(images.validation_rows) + len(images.test_rows),
        "seconds": np.array(seconds),
    }


def _filler(images: SiteImages) -> dict[str, Any]:
    """Random bytes, since Flower stores equal content only once."""
    size = min(int(images.given["wanted"][0]), survey.MOST_FILLER_BYTES)
    return {"filler": np.frombuffer(os.urandom(1 + size), np.uint8), "clock": time.time()}


ANSWERS: Mapping[str, Callable[[SiteImages], dict[str, Any]]] = {
    survey.FACTS: _facts,
    survey.FILLER: _filler,
    survey.COMPARE: lambda images: compare(images, survey.Compare.model_validate_json(_request(images))),
    survey.EXAMINE: audit_answers.examine,
    survey.TOKENS: audit_answers.tokens,
    survey.BLIND: audit_answers.blind,
}
