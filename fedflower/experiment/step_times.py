"""Time a run's steps in this process, before the run."""

import time
from dataclasses import dataclass, replace
from typing import Self

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.experiment.cohorts import why_one_at_a_time
from fedflower.experiment.preparation import Experiment
from fedflower.experiment.worker import Task, Worker
from fedflower.training.device import set_up_process


def suits_cohorts(experiment: Experiment) -> bool:
    return not why_one_at_a_time(experiment.config, experiment.network, experiment.config.traits)


def given_cohort_size(experiment: Experiment) -> int:
    """1 also where a GPU's worker will choose."""
    size = min(experiment.config.cohort_size, experiment.cost.clients_at_once)
    return size if size > 1 and suits_cohorts(experiment) else 1


def worker_for(experiment: Experiment, config: Config) -> Worker:
    """This also sets the process up as a worker's."""
    assert experiment.inputs.dataset is not None
    set_up_process(config)
    return Worker(config, experiment.network, experiment.inputs.dataset, *experiment.inputs.normalization)


@dataclass(frozen=True)
class StepTimes:
    seconds_per_trained_image: float
    seconds_per_scored_image: float
    seconds_per_feature: float = 0.0
    """It is paid once for each image, where a frozen backbone's features are used."""

    @classmethod
    def measured(cls, experiment: Experiment, cohort_size: int) -> Self:
        """Time a few steps of the real trainer, with the state of a returning client."""
        inputs, network = experiment.inputs, experiment.network
        assert inputs.dataset is not None
        size, rows = network.architecture.input_size, max(inputs.training_rows, key=len)[: experiment.config.batch_size]
        config = experiment.config.replace(
            local_epochs=1 if size > 64 or experiment.config.is_ridge else 10,  # a private ridge head pays for one step
            local_steps=0,
            eval_clients=False,
            eval_samples=max(16, 2**18 // size**2),
            fedala_max_epochs=1,
        )
        worker = worker_for(experiment, config)
        worker.cohort_size = cohort_size
        # Any noise costs the same, and nothing that is trained here is kept.
        tasks = [Task(0, 1, rows, experiment.first_model, {}, noise_multiplier=1.0)] * worker.cohort_size
        try:
            tasks = [replace(tasks[0], server_round=2, state=each.state) for each in worker.train_cohort(tasks)]
            worker.score_test()
            began = time.perf_counter()
            list(worker.train_cohort(tasks))
        except Exception as error:
            raise InputError(
                f"A trial of {config.model} with local-rule = {config.local_rule} raised {error!r}"
            ) from None
        trained = time.perf_counter()
        worker.score_test()
        images = config.local_epochs * len(rows) * len(tasks)
        scored = (time.perf_counter() - trained) / len(worker.test_rows)
        per_feature = (
            worker.features.seconds_per_image(inputs.dataset.train) if worker.features else scored * config.fits_ridge
        )
        return cls((trained - began) / images, scored, per_feature)
