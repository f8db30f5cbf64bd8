"""Push-sum on a directed graph from a file, through real Flower, against the paper's equations in NumPy."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.real_flower import finished

# Client 0 sends to four, and most send to one.
LINKS = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 0), (2, 0), (0, 4), (0, 5), (0, 3)]
CLIENTS, ROUNDS, RATE = 6, 8, 0.2
SETTINGS = {
    "strategy": "push-sum", "num-clients": CLIENTS, "samples-per-client": 10, "local-steps": 1, "learning-rate": RATE,
    "lr-decay": 1.0, "weight-decay": 0.0, "clip-norm": 0.0, "precision": "float64", "quorum": 0.0, "report": False,
    "model": "tests.support.plugins:perceptron", "local-rule": "tests.support.quadratic_rule:TowardsOwnNumber",
}  # fmt: skip


def push_sum(absences):
    """For one weight that starts at 0, each round's mean and variance over the clients that took part."""
    shares = np.eye(CLIENTS)
    for sender, receiver in LINKS:
        shares[receiver, sender] = 1
    shares /= shares.sum(axis=0)
    x, mass, stale = np.zeros(CLIENTS), np.ones(CLIENTS), None
    for absent in absences:
        new_x, new_mass = x, mass
        if stale is not None:
            replaced = shares * np.isin(range(CLIENTS), stale) * (1 - np.eye(CLIENTS))
            new_x, new_mass = (shares - replaced) @ x + (replaced @ mass) * x / mass, shares @ mass
        new_x = new_x - RATE * (new_x / new_mass - np.arange(CLIENTS))
        present, stale = ~np.isin(range(CLIENTS), absent), absent
        x, mass = np.where(present, new_x, x), np.where(present, new_mass, mass)
        yield (x / mass)[present].mean(), (x / mass)[present].var()


@pytest.mark.parametrize("dropout_rate", [0.0, 0.3])
def test_push_sum_follows_its_equations_across_a_resumption(flower, tmp_path, dropout_rate):
    (graph := tmp_path / "links.csv").write_text("to,from\n" + "".join(f"{to},{sender}\n" for sender, to in LINKS))
    zeros = {
        "1.weight": np.zeros((12, 192)),
        "1.bias": np.zeros(12),
        "3.weight": np.zeros((10, 12)),
        "3.bias": np.zeros(10),
    }
    save_file(zeros, weights := tmp_path / "zeros.safetensors")
    settings = SETTINGS | {"topology": str(graph), "init-weights": str(weights), "dropout-rate": dropout_rate}
    half = finished(flower.run_all(tmp_path, {"run": settings | {"num-server-rounds": ROUNDS // 2}})["run"])
    graph.unlink()
    run = finished(flower.run_all(tmp_path, {"rest": {"resume": str(half.path), "resume-rounds": ROUNDS}})["rest"])

    absences = [line["failed_clients"] for line in run.metrics]
    assert (len(absences), any(absences)) == (ROUNDS, dropout_rate > 0)
    means, variances = zip(*push_sum(absences), strict=True)
    for tensor in load_file(run.path / "model.safetensors").values():
        np.testing.assert_allclose(tensor, means[-1], rtol=1e-12)
    size = sum(array.size for array in zeros.values())
    np.testing.assert_allclose([line["consensus_distance"] / size for line in run.metrics], variances, rtol=1e-9)
    log = flower.log.read_text()
    assert "Weights zeros.safetensors: Its head (3) fits" in log
    assert "Graph links.csv: Of 10 links, 8 have no way back" in log
