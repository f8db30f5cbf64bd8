"""Models that stay in the workers give the results of stored ones."""

import json
import subprocess
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file

from fedflower.base.errors import RunError
from fedflower.client import answers
from fedflower.runs.reader import load_run
from tests.support import in_process
from tests.support.pretend_gpu import pretend_gpu
from tests.support.real_flower import FEDFLOWER, SMALL, alive, as_options, bits, family, finished, results, wait_for

GOSSIP = SMALL | {"strategy": "gossip", "topology": "exp", "num-clients": 7, "samples-per-client": 12, "quorum": 0}
GOSSIP |= {"dropout-rate": 0.25, "eval-samples": 40, "eval-every": 2, "resident": "on"}
RULES = "tests.support.resident_parts"


def assert_agree(resident, stored, tolerance):
    """All that the two runs leave behind, but for their times."""
    files = [file.relative_to(stored) for file in stored.rglob("*.safetensors") if "checkpoint" not in file.parts]
    for file in files:
        torch.testing.assert_close(load_file(resident / file), load_file(stored / file), atol=tolerance, rtol=0)
    for ours, theirs in zip(results(resident), results(stored), strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            margin = {"rel": 1e-5 if key == "consensus_distance" and not tolerance else 0, "abs": tolerance}
            assert ours[key] == (pytest.approx(value, **margin) if isinstance(value, float) else value), key


def test_two_ray_workers_with_dropouts_agree_with_stored_models(flower, tmp_path):
    settings = GOSSIP | {"precision": "float64"}
    outcomes = flower.run_all(tmp_path, {"resident": settings, "stored": settings | {"resident": "off"}})
    assert any(line["failed_clients"] for line in finished(outcomes["resident"]).metrics)
    assert "The models stay in 2 workers" in flower.log.read_text()
    assert_agree(tmp_path / "resident", finished(outcomes["stored"]).path, 1e-10)


CASES = {
    "weights by degree, kept models": {"topology": "star", "keep-rounds": "2", "keep-clients": "0,5"},
    "a graph that changes": {"topology": "one-peer-exp", "faulty-clients": "2", "fault": "sign-flip"},
    "state, personalised scores": {"topology": "full", "local-rule": "ditto", "momentum": 0.5, "keep-optimizer": True},
    "counters": {"topology": "ring", "model": f"{RULES}:with_batchnorm"},
    "clients that fail": {"topology": "ring", "local-rule": f"{RULES}:SometimesFails"},
    "rounds without anyone": {"num-clients": 3, "dropout-rate": 0.8, "num-server-rounds": 7},
    "a head": {"train-only": "head", "head-start": "ridge", "dropout-rate": 0},
}


@pytest.mark.parametrize("name", CASES)
def test_on_a_cpu_no_bit_of_a_model_differs(tmp_path, capsys, name):
    in_process.run(tmp_path / "resident", GOSSIP | CASES[name], workers=3)
    assert "The models stay in 3 workers" in capsys.readouterr().out
    in_process.run(tmp_path / "stored", GOSSIP | CASES[name] | {"resident": "off"})
    assert_agree(tmp_path / "resident", tmp_path / "stored", 0)


def test_gpus_keep_their_models_unasked_and_mix_across_the_cut(tmp_path, capsys):
    settings = GOSSIP | {"precision": "float64", "cohort-size": 2, "resident": "auto", "num-server-rounds": 3}
    settings |= {"model": f"{RULES}:small"}
    with pretend_gpu():
        in_process.run(tmp_path / "resident", settings, gpus=2)
    assert "The models stay in 2 workers" in capsys.readouterr().out
    in_process.run(tmp_path / "stored", settings)
    assert "The models" not in capsys.readouterr().out
    assert_agree(tmp_path / "resident", tmp_path / "stored", 1e-10)


@pytest.mark.parametrize(("workers", "models"), [(1, 2), (2, 2 * 2 + 4 + 4 + 1)])
def test_few_models_cross_the_bus(tmp_path, workers, models):
    """One GPU sends the mean, and gets it back to score. Two send sums in float64, and swap the ends of their arcs."""
    moved, clients = [], 12

    def count_rounds(message, answer):
        order = json.loads(message.content["resident"]["json"]) if "resident" in message.content else {}
        if order.get("home") == 0 and order["step"] == ("train" if workers == 1 else "show"):
            moved.append(gpu.bytes_up + gpu.bytes_down)
        return answer(message)

    settings = GOSSIP | {"topology": "ring", "num-clients": clients, "samples-per-client": 2, "dropout-rate": 0}
    settings |= {"model": f"{RULES}:wide", "eval-every": 1, "cohort-size": 3, "num-server-rounds": 3}
    with pretend_gpu() as gpu:
        run = in_process.run(tmp_path / "run", settings, workers=workers, gpus=workers, intercept=count_rounds)
    # Images and samples make up the rest.
    assert 0 <= (moved[-1] - moved[-2]) / run.info["model_bytes"] - models < 0.3


def test_the_disk_sees_the_models_only_at_checkpoints(tmp_path):
    seen = set()

    def look(message, answer):
        seen.update(file.name.split("-")[1] for file in (tmp_path / "run" / "checkpoint").glob("round-*"))
        return answer(message)

    run = in_process.run(tmp_path / "run", GOSSIP, intercept=look)
    assert seen == {"0"}
    assert [file.name[:8] for file in (run.path / "checkpoint").glob("round-*")] == ["round-4-"]


@pytest.mark.parametrize(
    ("changes", "grid", "reason"),
    [
        ({"strategy": "push-sum"}, {}, "only those of strategy = gossip"),
        ({"compression": "top-k"}, {}, "a codec needs them on the host"),
        ({"resident": "auto", "cohort-size": 1, "num-clients": 40}, {"gpus": 2}, "a worker would need"),
    ],
)
def test_a_run_says_why_its_models_are_stored(tmp_path, capsys, changes, grid, reason):
    with pretend_gpu(free_bytes=5e6):
        run = in_process.run(tmp_path / "run", GOSSIP | {"num-server-rounds": 1, "local-steps": 1} | changes, **grid)
    assert run.status == "finished"
    assert reason in capsys.readouterr().out


def test_a_worker_that_is_lost_again_and_again_ends_the_run(tmp_path):
    def restart_in_round_3(message, answer):
        if message.content["config"].get("server-round") == 3:
            answers._client_with.cache_clear()
        return answer(message)

    with pytest.raises(RunError, match=r"a worker that held clients' models was lost. The last checkpoint is whole"):
        in_process.run(tmp_path / "run", GOSSIP | {"checkpoint-every": 2}, intercept=restart_in_round_3)
    assert load_run(tmp_path / "run").status == "failed"


@pytest.mark.slow
def test_neither_a_lost_worker_nor_a_kill_changes_the_result(tmp_path):
    """A worker dies in round 4, and the run goes back by itself. In round 6 all its processes are killed."""
    settings = GOSSIP | {"num-server-rounds": 7, "checkpoint-every": 2, "dropout-rate": 0.1, "workers": 2}
    settings |= {"momentum": 0.5, "keep-optimizer": True, "local-rule": f"{RULES}:DiesAndThenHangs"}
    (notes := tmp_path / "notes").mkdir()
    settings |= {"rule-options": str(notes)}
    with subprocess.Popen([*FEDFLOWER, "run", "--out", tmp_path / "run", *as_options(settings)]) as command:
        wait_for(lambda: (notes / "hangs").exists() or command.poll() is not None)
        processes = family(command)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    wait_for(lambda: not alive(processes))
    assert "lost with its clients' models, so the run goes back to round 3" in (tmp_path / "run/flower.log").read_text()
    assert len(load_run(tmp_path / "run").metrics) == 5

    resumed = in_process.resume(tmp_path / "run")
    whole = in_process.run(tmp_path / "whole", settings)
    assert (bits(resumed.path), results(resumed.path)) == (bits(whole.path), results(whole.path))
