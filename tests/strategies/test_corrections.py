"""SCAFFOLD and gradient tracking, against their papers' equations and the optimum of a quadratic."""

import numpy as np
import pytest

from tests.support.quadratic import RATE, STEPS, QuadraticRun, descend, optimum, ring

pytestmark = pytest.mark.usefixtures("message_identity")


def test_scaffold_follows_option_two_with_sampled_clients():
    run = QuadraticRun(6, strategy="scaffold", clients_per_round=3)
    model, control, controls = np.zeros(64), np.zeros(64), np.zeros((6, 64))
    for number in range(1, 7):
        chosen = run.strategy.select(number)
        trained = np.array([descend(model, client, 6, control - controls[client]) for client in chosen])
        changes = (model - trained) / (RATE * STEPS) - control
        controls[chosen] += changes
        model, control = trained.mean(axis=0), control + changes.sum(axis=0) / 6
    np.testing.assert_allclose(run.final, model, atol=1e-13)


def test_gradient_tracking_follows_k_gt():
    run = QuadraticRun(6, strategy="gradient-tracking", topology="ring")
    models, corrections = np.zeros((2, 6, 64))
    for _ in range(6):
        trained = np.array([descend(models[client], client, 6, corrections[client]) for client in range(6)])
        tracked = (models - trained) / (RATE * STEPS)
        models, corrections = ring(6) @ trained, corrections - tracked + ring(6) @ tracked
    np.testing.assert_allclose(run.final, models.mean(axis=0), atol=1e-13)


@pytest.mark.parametrize("absent", [(), {(2, 1), (3, 1), (3, 3), (7, 0)}])
@pytest.mark.parametrize(("plain", "corrected"), [("fedavg", "scaffold"), ("gossip", "gradient-tracking")])
def test_the_corrections_reach_the_optimum_where_the_plain_methods_stall(plain, corrected, absent):
    def error(strategy, rounds):
        run = QuadraticRun(rounds, 8, absent, strategy=strategy, topology="ring", num_clients=4)
        return np.abs(run.final - optimum(4, 8)).max()

    assert error(plain, 30) > 0.02
    assert error(corrected, 70) < 1e-8
