"""How many operators a step dispatches. On a GPU each is a launch, and small ones cost the same as large ones."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from fedflower.config import Config
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.preparation import Experiment
from fedflower.experiment.worker import Task, Worker


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.all = self.computing = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.all += 1
        self.computing += not operator.is_view
        return operator(*args, **(kwargs or {}))


def per_client_and_step(config: Config) -> tuple[float, float]:
    """All operators, and those that are no views, over a whole round: loading and preparing batches count too."""
    inputs = Inputs.load(config)
    assert inputs.dataset is not None
    experiment = Experiment.prepare(inputs, inputs.classes)
    worker = Worker(config, experiment.network, inputs.dataset, *inputs.normalization)
    tasks = [Task(client, 1, inputs.rows[client], experiment.first_model, {}) for client in range(worker.cohort_size)]
    with _Counter() as counter:
        steps = sum(trained.metrics["images"] for trained in worker.train_cohort(tasks)) / config.batch_size
    return counter.all / steps, counter.computing / steps
