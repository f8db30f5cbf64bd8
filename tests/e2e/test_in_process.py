"""The tests' own Grid stands in for Flower, so it must give what Flower gives."""

from tests.support import in_process
from tests.support.real_flower import SMALL, bits, finished, results

SETTINGS = SMALL | {"strategy": "gossip", "local-rule": "moon", "model": "fedflower.models.probe:probe"}


def test_a_run_in_this_process_equals_one_through_flower(flower, tmp_path):
    real = finished(flower.run_all(tmp_path, {"real": SETTINGS})["real"])
    in_process.run(tmp_path / "halves", SETTINGS | {"num-server-rounds": 2, "schedule-rounds": 4, "eval-every": 1})
    runs = [
        in_process.run(tmp_path / "files", SETTINGS),
        in_process.run(tmp_path / "arrays", SETTINGS | {"transport": "arrays"}, nodes=4),
    ]
    for run in runs:
        assert results(run.path) == results(real.path)
    for run in [*runs, in_process.resume(tmp_path / "halves", 4)]:
        assert bits(run.path) == bits(real.path)
    assert runs[0].metrics[-1]["bytes_relayed"] < runs[1].metrics[-1]["bytes_relayed"]
