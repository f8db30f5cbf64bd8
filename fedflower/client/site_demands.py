"""What a device holds a run to once it has built the run's model and data. It relies on no check of the server's."""

from dataclasses import replace

import numpy as np
from flwr.app import UserConfig

from fedflower.base.errors import InputError
from fedflower.client.causes import TellableError
from fedflower.client.own_images import Rows
from fedflower.client.site_rules import least_images
from fedflower.config import Config
from fedflower.data import Dataset
from fedflower.models.network import Network
from fedflower.privacy.refusals import check_settings
from fedflower.protocol.messages import Job
from fedflower.rules import LocalRule, rule_of
from fedflower.training.scoring import fixed_sample
from fedflower.training.trainer import trains_batchnorm


def without_small_classes(
    dataset: Dataset, rows: Rows, config: Config, node_config: UserConfig
) -> tuple[Dataset, Rows]:
    """Leaves a class out of the training, validation or test rows where it has fewer there than `least-images`."""
    if (least := least_images(node_config)) == 1:
        return dataset, rows

    def kept(labels: np.ndarray, among: np.ndarray) -> np.ndarray:
        return among[np.bincount(labels[among])[labels[among]] >= least]

    # Noise covers a private run's training images, and would not if one of them decided on the others.
    train = rows.train if config.dp_level == "image" else kept(dataset.train.labels, rows.train)
    validation, test = kept(dataset.train.labels, rows.validation), None
    if dataset.test is not None:
        scored = np.arange(len(dataset.test)) if rows.test is None else rows.test
        test = kept(dataset.test.labels, fixed_sample(scored, config.eval_samples))
    if test is None or not len(test):
        return replace(dataset, test=None), Rows(train, validation)
    return dataset, Rows(train, validation, test)


def check_privacy(job: Job, network: Network) -> None:
    if job.config.dp_level == "none":
        return
    rule = rule_of(job.config, job.traits)
    try:
        check_settings(job.config, trains_batchnorm(job.config, network), rule.private and rule.loss is LocalRule.loss)
    except InputError as error:
        raise TellableError(str(error)) from None  # it speaks only of what the server sent
