"""The sentences on gossip against FedAvg. With 16 clients a ring matches FedAvg-3, a grid 5 and exp 4."""

import subprocess
import sys

import pytest

from fedflower.report.comparison import compare_runs
from tests.support.made_up_runs import write_run


@pytest.fixture
def seeds(tmp_path):
    def write(finals, **settings):
        name = "-".join(str(value) for value in settings.values() if not isinstance(value, dict))
        return [write_run(tmp_path / f"{name}-{seed}", [f], seed=seed, **settings) for seed, f in enumerate(finals)]

    return write


def test_each_side_can_win(seeds):
    runs = [
        *seeds([0.60, 0.62], strategy="gossip", topology="ring"),
        *seeds([0.51, 0.528], clients_per_round=3),
        *seeds([0.70, 0.718], clients_per_round=6),
        *seeds([0.90, 0.91], clients_per_round=4),
    ]
    assert compare_runs(runs).verdicts == [
        "DFedAvg ring against FedAvg-3 at matched bandwidth: gossip is ahead by 9.1 points "
        "(61.0% against 51.9%; interval 6.6 to 11.6); gossip used 5.3 times the compute.",
        "DFedAvg ring against FedAvg-6 at twice the bandwidth: FedAvg is ahead by 9.9 points "
        "(70.9% against 61.0%; interval 7.4 to 12.4); gossip used 2.7 times the compute.",
        "Overall, gossip is ahead in 1 of 2 comparisons, and FedAvg is ahead in 1; "
        "gossip used 2.7 to 5.3 times the compute.",
    ]


@pytest.mark.parametrize("fedavg", [[0.10, 0.61], [0.10, 0.60], [0.605, 0.615]])
def test_differences_that_scatter_give_no_clear_difference(seeds, fedavg):
    runs = [*seeds([0.60, 0.62], strategy="gossip", topology="grid"), *seeds(fedavg, clients_per_round=5)]
    verdicts = compare_runs(runs).verdicts
    assert len(verdicts) == 2
    assert all("no clear difference" in sentence and "ahead" not in sentence for sentence in verdicts)


def test_one_seed_on_either_side_gives_no_verdict(seeds):
    runs = [*seeds([0.9, 0.95], strategy="gossip", topology="exp"), *seeds([0.1], clients_per_round=8)]
    verdicts = compare_runs(runs).verdicts
    assert len(verdicts) == 2
    assert all("no verdict" in sentence and "ahead" not in sentence for sentence in verdicts)


def test_other_settings_must_agree(seeds):
    runs = [
        *seeds([0.6, 0.7], strategy="gossip", topology="ring"),
        *seeds([0.1, 0.2], clients_per_round=3, batch_size=5),
    ]
    comparison = compare_runs(runs)
    assert comparison.verdicts == []
    assert comparison.notes[0].startswith("No verdict for DFedAvg ring")


def test_a_sweep_pairs_within_each_task(seeds):
    runs = []
    for epochs, fedavg in ((1, [0.1, 0.2]), (2, [0.8, 0.9])):
        runs += seeds([0.5, 0.6], strategy="gossip", topology="ring", local_epochs=epochs)
        runs += seeds(fedavg, clients_per_round=3, local_epochs=epochs)
    first, second, _ = compare_runs(runs).verdicts
    assert "(local-epochs 1): gossip is ahead by 40.0" in first
    assert "(local-epochs 2): FedAvg is ahead by 30.0" in second


def test_a_full_graph_pairs_once(seeds):
    runs = [*seeds([0.5, 0.6], strategy="gossip", topology="full"), *seeds([0.5, 0.6], clients_per_round=16)]
    sentence, _ = compare_runs(runs).verdicts
    assert "matched bandwidth" in sentence and sentence.endswith("both used the same compute.")


def test_a_loose_match_is_pointed_out(seeds):
    gossip = seeds([0.5, 0.6], strategy="gossip", topology="exp", metrics={"bytes_busiest_client": 14_000})
    (note,) = compare_runs([*gossip, *seeds([0.5, 0.6], clients_per_round=4)]).notes
    assert "1.8 times the bytes" in note


def test_imports_stay_light():
    script = (
        "import sys, fedflower.report.comparison; assert 'matplotlib' not in sys.modules; "
        "import fedflower.report.page; assert not {'torch', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
