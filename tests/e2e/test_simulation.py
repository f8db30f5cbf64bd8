"""What real Flower and Ray compute, against a loop over stock torchvision, and under faults."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.models import resnet18

from fedflower.data import load_dataset
from fedflower.runs.folder import kept_model_file
from fedflower.runs.reader import load_run
from tests.support import in_process
from tests.support.images import write_images
from tests.support.plugins import faulty
from tests.support.real_flower import SMALL, bits, finished, results, snapshot

pytestmark = pytest.mark.slow

HOSTED = {
    "fedavg": SMALL | {"num-clients": 6, "clients-per-round": 3, "local-rule": "moon", "augment": "crop-flip"},
    "gossip": SMALL | {"num-clients": 6, "strategy": "gossip", "local-rule": "moon", "augment": "crop-flip"},
    "resnet": SMALL
    | {"strategy": "gossip", "model": "resnet18-gn", "input-size": 32, "num-server-rounds": 2, "eval-samples": 8},
    "cyclic": SMALL | {"num-clients": 6, "strategy": "cyclic", "num-server-rounds": 2},
}
EVERYONE = SMALL | {"fraction-train": 1.0}


def stock_resnet():
    return resnet18(num_classes=3, norm_layer=lambda channels: nn.GroupNorm(2, channels))


@pytest.fixture(scope="module")
def outcomes(flower, tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulation")
    torch.manual_seed(0)
    save_file(stock_resnet().state_dict(), folder / "first.safetensors")
    reference = {
        "dataset": write_images(folder / "images", {"a": 8, "b": 8, "c": 8}, 32),
        "model": "resnet18-gn",
        "init-weights": str(folder / "first.safetensors"),
        "precision": "float64",
        "num-clients": 4,
        "clients-per-round": 2,
        "topology": "ring",
        "num-server-rounds": 2,
        "local-epochs": 2,
        "lr-decay": 0.5,
        "weight-decay": 0.05,
        "report": False,
    }
    uneven = write_images(
        folder / "owners", {"none/cat": 0, "one/dog": 1, "seven/cat": 3, "seven/dog": 4, "test/dog": 1}, 8
    )
    queue = HOSTED | {
        "reference-fedavg": reference,
        "reference-gossip": reference | {"strategy": "gossip"},
        "full": SMALL | {"strategy": "gossip", "topology": "full", "precision": "float64"},
        "everyone": EVERYONE | {"precision": "float64", "eval-clients": True, "keep-rounds": "2", "tensorboard": True},
        "faults": EVERYONE | faulty(faults={"1/0": "nan", "2/1": "raise", "3/2": "hang"}) | {"client-timeout": 3},
        "unharmed": EVERYONE | faulty(),
        "dead-worker": EVERYONE | faulty(faults={"2/1": "die"}, marker=folder / "died"),
        "below-quorum": EVERYONE | faulty(faults={"3/0": "raise", "3/1": "raise", "3/2": "raise"}),
        "stopped": EVERYONE | faulty(faults={"3/0": "raise", "3/1": "raise", "3/2": "raise"}),
        "lower-quorum": {"resume": str(folder / "stopped"), "quorum": 0.25},
        "same-folder": EVERYONE | {"output-dir": str(folder / "unharmed")},
        "uneven": SMALL
        | {"dataset": uneven, "partition": "natural", "num-clients": 3, "samples-per-client": 0, "strategy": "gossip"},
    }
    return flower.run_all(folder, queue)


def reference_loop(run):
    """Each client's images fit in one batch, so their order does not matter."""
    data, model = load_dataset(run.config).train, stock_resnet().double()
    mean, std = (np.array(run.info["normalization"][key]) for key in ("mean", "std"))
    images, labels = torch.tensor((data.images / 255 - mean) / std).permute(0, 3, 1, 2), torch.tensor(data.labels)

    def train(state, rows, rate):
        model.load_state_dict(state)
        optimizer = torch.optim.SGD(model.parameters(), rate, weight_decay=0.05)
        for _ in range(2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 10)
            optimizer.step()
        return {key: value.clone() for key, value in model.state_dict().items()}

    def average(states):
        return {key: sum(state[key].double() for state in states) / len(states) for key in states[0]}

    models = [load_file(run.config.init_weights)] * 4
    for line, rate in zip(run.metrics, (0.1, 0.05), strict=True):
        if run.config.strategy == "gossip":
            starts = [average([models[client - 1], models[client], models[(client + 1) % 4]]) for client in range(4)]
        else:
            starts = [average(models)] * 4
        models = [train(starts[client], run.partition[client], rate) for client in line["clients"]]
    mean_model = average(models)
    return mean_model, np.mean([sum((m[key] - mean_model[key]).square().sum() for key in m) for m in models])


@pytest.mark.parametrize("strategy", ["fedavg", "gossip"])
def test_the_fast_path_agrees_with_stock_torchvision(outcomes, strategy):
    run = finished(outcomes[f"reference-{strategy}"])
    found, (expected, consensus) = load_file(run.path / "model.safetensors"), reference_loop(run)
    assert run.info["fast_path"]
    stock_resnet().load_state_dict(found, strict=True)
    torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)
    corner, first = (
        state["layer4.1.conv2.weight"][:, :, 0, 0] for state in (found, load_file(run.config.init_weights))
    )
    torch.testing.assert_close(corner, first.double() * (1 - 0.005) ** 2 * (1 - 0.0025) ** 2, atol=1e-12, rtol=0)
    if strategy == "gossip":
        assert run.metrics[-1]["consensus_distance"] == pytest.approx(consensus, rel=1e-7)


def test_gossip_on_the_full_graph_is_fedavg_with_everyone(outcomes):
    models = [load_file(finished(outcomes[name]).path / "model.safetensors") for name in ("full", "everyone")]
    torch.testing.assert_close(*models, atol=1e-11, rtol=0)


@pytest.mark.parametrize(("nodes", "workers"), [(1, 1), (6, 2)])
def test_hosting_never_changes_a_bit(outcomes, tmp_path, nodes, workers):
    for name, outcome in in_process.run_all(tmp_path, HOSTED, nodes=nodes, workers=workers).items():
        assert finished(outcome).info["hardware"]["workers"] == workers
        assert bits(outcome.folder) == bits(finished(outcomes[name]).path)
        assert results(outcome.folder) == results(outcomes[name].folder)


def test_traffic_follows_the_algorithm(outcomes):
    fedavg, gossip = (finished(outcomes[name]) for name in ("fedavg", "gossip"))
    names, size = ("bytes_per_client", "bytes_server", "bytes_total", "bytes_relayed"), fedavg.info["model_bytes"]
    assert size == pytest.approx(4 * fedavg.info["parameters"], rel=0.01)
    assert [fedavg.metrics[1][name] / size for name in names] == [2, 6, 6, 0]
    # Among 6 clients, exp links those 1, 2 and 4 apart: four neighbours each.
    assert [gossip.metrics[1][name] / size for name in names] == [8, 0, 24, 0]


def test_kept_models_are_the_trained_clients_and_their_average(outcomes):
    run = finished(outcomes["everyone"])
    clients = [load_file(kept_model_file(run.path, 2, client)) for client in range(4)]
    average = {key: sum(client[key] for client in clients) / 4 for key in clients[0]}
    torch.testing.assert_close(load_file(kept_model_file(run.path, 2)), average)
    assert [folder.name for folder in (run.path / "kept").iterdir()] == ["round-2"]
    assert list(run.metrics[0]["client_accuracy"]) == ["0", "1", "2", "3"]


def test_tensorboard_has_the_curve(outcomes):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = finished(outcomes["everyone"])
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("test_accuracy")
    assert {event.step: event.value for event in events} == pytest.approx(run.curve("test_accuracy"))


def test_each_failure_is_named_and_spares_the_others(outcomes):
    metrics = finished(outcomes["faults"]).metrics
    assert [line["failures"] for line in metrics] == [
        {"0": "NaN or infinity in the model"},
        {"1": "ValueError: a fault in the rule"},
        {"2": "exceeded client-timeout = 3 s"},
        {},
    ]
    assert [line["clients"] for line in metrics] == [[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2, 3]]


def test_a_dead_ray_worker_changes_nothing(outcomes):
    run = finished(outcomes["dead-worker"])
    assert (run.path.parent / "died").exists()
    assert bits(run.path) == bits(finished(outcomes["unharmed"]).path)


def test_below_the_quorum_a_run_stops_ready_to_resume(outcomes):
    stopped = outcomes["below-quorum"]
    assert "1 of 4 clients answered" in stopped.error
    assert "fedflower resume" in stopped.error
    assert (load_run(stopped.folder).status, len(load_run(stopped.folder).metrics)) == ("stopped", 2)
    assert [len(line["clients"]) for line in finished(outcomes["lower-quorum"]).metrics] == [4, 4, 1, 4]


def test_a_run_never_overwrites_another(outcomes):
    assert "already holds a run" in outcomes["same-folder"].error
    assert finished(outcomes["unharmed"]).config.local_rule == "tests.support.plugins:Faulty"


def test_old_checkpoints_are_pruned(outcomes):
    folder = finished(outcomes["gossip"]).path / "checkpoint"
    names = sorted(file.name.rsplit("-", 1)[0] if file.suffix == ".bin" else file.name for file in snapshot(folder))
    assert names == ["initial.safetensors", "manifest.json", "round-4", *["round-4.safetensors"] * 6]


def test_clients_with_0_1_and_7_images_train(outcomes):
    run = finished(outcomes["uneven"])
    assert sorted(map(len, run.partition)) == [0, 1, 7]
    assert (run.metrics[0]["images_trained"], run.metrics[0]["failures"]) == (8, {})
