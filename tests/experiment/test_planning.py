import pytest
import torch

from fedflower.base import machine
from fedflower.base.errors import InputError
from fedflower.experiment import planning
from fedflower.launch.runner import federation_config
from tests.support.experiments import prepare
from tests.support.real_flower import fedflower


def test_plan_gives_traffic_by_hand_and_the_other_needs():
    lines = fedflower("plan", "--set", "strategy=gossip", "--set", "topology=ring").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["Model", "Workers", "Memory", "Disk", "Traffic", "Time"]
    # 21,686 weights and a little padding make 87 kB, which 100 clients each get from two neighbours.
    assert "17.4 MB a round (348 kB per client), 522 MB in all" in lines[4]


def test_workers_follow_cores_clients_and_memory(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 16)
    monkeypatch.setattr(machine, "available_memory", lambda: 100e9)
    assert planning.place(prepare(device="cpu")).workers == 10
    gossip = prepare(strategy="gossip", device="cpu")
    assert planning.place(gossip).workers == 16
    monkeypatch.setattr(machine, "available_memory", lambda: 3.2e9)
    assert planning.place(gossip).workers == 3
    monkeypatch.setattr(machine, "available_memory", lambda: 1e9)
    with pytest.raises(InputError, match="of memory, and 1 GB is available"):
        planning.place(gossip)


def test_a_run_too_large_for_the_disk_is_told_what_fits(monkeypatch, tmp_path):
    monkeypatch.setattr(planning, "free_disk", lambda folder: 5_000_000)
    with pytest.raises(InputError, match=r"17\.7 MB of disk.*num-clients = 28 would fit"):
        planning.check_disk(prepare(strategy="gossip"), tmp_path)


def test_gpus_are_shared_evenly_among_the_workers(monkeypatch):
    experiment = prepare(strategy="gossip")
    monkeypatch.setattr(machine, "cores", lambda: 6)
    monkeypatch.setattr(machine, "available_memory", lambda: 100e9)
    monkeypatch.setattr(planning, "training_device", lambda config: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (16e9, 16e9))
    assert federation_config(planning.place(experiment), 1, None).split() == [
        "num-supernodes=24",
        "client-resources-num-cpus=1",
        "client-resources-num-gpus=0.3333",
        "init-args-num-cpus=6",
        "init-args-num-gpus=2",
    ]
