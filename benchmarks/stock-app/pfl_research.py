"""Baseline: FedAvg in Apple's pfl-research, started by torchrun with one single-threaded process per core."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from stock_training import build_model, client_data, read_job

folder = sys.argv[1]
job, times = read_job(folder), [time.perf_counter()]
torch.set_num_threads(1)


class Stopwatch(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):  # type: ignore[no-untyped-def]
        times.append(time.perf_counter())
        return False, Metrics()


torch.manual_seed(0)
module = build_model(job["model"])
vars(module).update(loss=lambda x, y, **_: torch.nn.functional.cross_entropy(module(x), y), metrics=lambda *_, **__: {})
model = PyTorchModel(
    module,
    local_optimizer_create=lambda parameters, lr: torch.optim.SGD(parameters, lr=lr, weight_decay=0.001),
    central_optimizer=torch.optim.SGD(module.parameters(), lr=1.0),
)
clients = FederatedDataset(
    lambda client: Dataset(client_data(folder, client)), get_user_sampler("minimize_reuse", range(job["num-clients"]))
)
rounds = job["num-server-rounds"]
FederatedAveraging().run(
    # It evaluates only in the first round, which is not timed.
    NNAlgorithmParams(
        rounds, evaluation_frequency=rounds, train_cohort_size=job["clients-per-round"], val_cohort_size=0
    ),
    SimulatedBackend(clients, clients),
    model,
    NNTrainHyperParams(
        local_batch_size=job["batch-size"],
        local_num_epochs=job["local-epochs"],
        local_learning_rate=0.1,
        local_max_grad_norm=10.0,
    ),
    NNEvalHyperParams(local_batch_size=None),
    callbacks=[Stopwatch()],
)
if os.environ["RANK"] == "0":
    Path(folder, "times.json").write_text(json.dumps(times))
