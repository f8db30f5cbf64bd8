import numpy as np
import pytest
import torch

from fedflower.experiment.worker import Task, Worker
from tests.support.experiments import prepare


def test_the_balanced_loss_weighs_each_classs_probability_by_the_clients_count_of_it():
    experiment = prepare(loss="balanced", precision="float64")
    dataset, network = experiment.inputs.dataset, experiment.network
    rows = np.concatenate([np.flatnonzero(dataset.train.labels == label)[:count] for label, count in ((0, 29), (3, 4))])
    trainer = Worker(experiment.config, network, dataset, (0.5,) * 3, (0.5,) * 3)._trainer(Task(0, 1, rows, {}, {}), {})
    # With equal logits, the shares are the counts plus one: 30, 5 and eight times 1.
    loss = trainer.cross_entropy(torch.zeros(2, 10, dtype=torch.float64), torch.tensor([0, 3]))
    assert float(loss) == pytest.approx(-(np.log(30 / 43) + np.log(5 / 43)) / 2)
