import pytest

from fedflower.base import machine
from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.experiment import cohort_trial, gpu_trial, planning
from fedflower.launch.preflight import check_run
from fedflower.launch.runner import federation_config
from fedflower.studies.cost import estimate
from tests.support import in_process
from tests.support.experiments import prepare
from tests.support.pretend_gpu import pretend_gpu
from tests.support.real_flower import fedflower


def test_plan_gives_traffic_by_hand_and_the_other_needs():
    lines = fedflower("plan", "--set", "strategy=gossip", "--set", "topology=ring").stdout.splitlines()
    assert [line.split()[0] for line in lines[:6]] == ["Model", "Workers", "Memory", "Disk", "Traffic", "Time"]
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


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 6)
    monkeypatch.setattr(machine, "available_memory", lambda: 100e9)
    monkeypatch.setattr(planning, "_trains_on_a_gpu", lambda config: True)
    monkeypatch.setattr(planning, "tried_on_the_gpu", lambda config, clients: gpu_trial.GpuTrial(clients, None))
    monkeypatch.setattr(planning, "free_gpu_memory", lambda: [16e9, 16e9])


def test_gpus_are_shared_evenly_among_workers_that_train_one_client_at_a_time(two_gpus):
    experiment = prepare(strategy="gossip", local_rule="moon")
    assert federation_config(planning.place(experiment), 1, None).split() == [
        "num-supernodes=24",
        "client-resources-num-cpus=1",
        "client-resources-num-gpus=0.3333",
        "init-args-num-cpus=6",
        "init-args-num-gpus=2",
    ]


def test_cohorts_get_one_process_on_each_gpu_and_must_fit_there(two_gpus):
    placements = [planning.place(prepare(strategy="gossip", cohort_size=size)) for size in (0, 1, 10, 100)]
    assert [(each.workers, each.gpu_share) for each in placements] == [(2, 1), (6, 0.3333), (2, 1), (1, 1)]
    with pytest.raises(InputError, match=r"16 GB free on a GPU\. A smaller cohort-size or model would fit"):
        many = {"num_clients": 10_000, "samples_per_client": 9, "dirichlet_disjoint": False}
        planning.place(prepare(strategy="gossip", cohort_size=10_000, **many))


def test_a_rejected_cohort_leaves_several_workers_on_each_gpu_also_after_resuming(two_gpus, monkeypatch, tmp_path):
    in_process.run(
        tmp_path / "run", {"num-clients": 8, "samples-per-client": 4, "num-server-rounds": 1, "report": False}
    )
    assert planning.place(check_run({"resume": str(tmp_path / "run"), "resume-rounds": 2})).workers == 6
    monkeypatch.setattr(planning, "tried_on_the_gpu", lambda config, clients: gpu_trial.GpuTrial(1, None))
    assert planning.place(prepare(strategy="gossip")).workers == 6


def test_a_cohort_keeps_to_half_the_hosts_memory_and_the_plan_counts_it(two_gpus, monkeypatch):
    experiment = prepare(strategy="gossip", model="resnet18-gn", input_size=32)
    size, plenty = experiment.model_bytes, planning.place(experiment).memory_bytes
    assert planning.largest_cohort(experiment, 2) == 50
    # Each of two workers gets 1 GB. The first client takes 10 models of 17 MB and each other 3, so 17 fit.
    monkeypatch.setattr(machine, "available_memory", lambda: 4e9)
    assert planning.largest_cohort(experiment, 2) == 17
    assert plenty - planning.place(experiment).memory_bytes == 2 * (50 - 17) * 3 * size


def test_workers_ask_for_a_clusters_gpus_though_this_machine_has_none(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.setattr(planning, "has_gpu", lambda: False)
    wishes = {"device": "cuda"}, {"local-rule": "moon"}, {"device": "cpu"}
    assert [planning.place(prepare(**wish)).gpu_share for wish in wishes] == [1, 0.125, 0]


def test_the_command_leaves_the_gpu_to_one_trial_in_another_process(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 4)
    monkeypatch.setattr(gpu_trial, "_tried", {})
    runs = {str(seed): Config.parse({"seed": seed, "num-clients": 4, "batch-size": 8}) for seed in range(2)}
    with pretend_gpu() as gpu:
        cost = estimate(runs, {})
    (trial,) = gpu_trial._tried.values()
    assert (cost.placement.gpus, cost.placement.workers) == (1, 1 if trial.cohort_size > 1 else 4)
    assert trial.times.seconds_per_trained_image > 0 == gpu.bytes_up


def test_the_trial_chooses_a_cohort_on_the_gpu(monkeypatch):
    monkeypatch.setattr(cohort_trial, "seconds_per_step", lambda worker, size: 1 / size)
    with pretend_gpu() as gpu:
        assert gpu_trial.try_here(Config.parse({"batch-size": 4}), 2).cohort_size == 2
    assert gpu.waits["CohortTrainer.fit"]


def test_the_time_counts_pooled_images_and_every_model_that_is_scored(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 1)
    common = {"num-clients": 4, "partition": "iid", "samples-per-client": 50, "num-server-rounds": 1}
    common |= {"local-epochs": 2, "eval-samples": 100, "validation-share": 0.2, "personalised": "off"}
    for strategy, models in (("pooled", 1.2), ("alone", 4)):
        experiment, one_worker = prepare(strategy=strategy, **common), planning.Placement(1, 0, 0, 1)
        held_out = sum(map(len, experiment.inputs.validation))
        fixed, training, scoring = (
            planning.Speed(*speeds).run_seconds(experiment, one_worker) for speeds in ((0, 0), (1, 0), (0, 1))
        )
        assert 30 <= held_out <= 50
        assert training - fixed == pytest.approx(2 * (200 - held_out))
        assert scoring - fixed == pytest.approx(models * 100 + int(models) * held_out)


@pytest.mark.parametrize(
    "settings", [{"dp-level": "image"}, {"dp-level": "image", "strategy": "ridge"}, {"cohort-size": 3}]
)
def test_the_trial_runs_with_privacy_and_with_cohorts(settings):
    assert planning.Speed.trial(prepare(device="cpu", **settings)).seconds_per_trained_image > 0
