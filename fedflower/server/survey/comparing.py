"""Has each site compare the federated model with its own, and with one that never saw it."""

from pathlib import Path

import numpy as np

from fedflower.data.dataset import NO_OWNER
from fedflower.models.weights import read_state
from fedflower.protocol.ridge import GIVEN
from fedflower.protocol.survey import COMPARE, FEDERATED, UNSEEN, Compare, Comparisons, SiteComparison
from fedflower.server.survey.asking import Sites
from fedflower.strategies import Model
from fedflower.training.scoring import fixed_sample

_MOST_SCORED, _LEAST_EACH = 200_000, 500  # of the test images that belong to no site


def compare(sites: Sites, request: Compare) -> Comparisons:
    has_own = {client: not sites.dataset or len(sites.own_test_rows(client)) > 0 for client in sites.clients}
    if not all(has_own.values()):
        shared = fixed_sample(sites.own_test_rows(NO_OWNER), max(_LEAST_EACH, _MOST_SCORED // len(has_own)))
        sites.test_rows = lambda client: sites.own_test_rows(client) if has_own[client] else shared
    records = {FEDERATED: _model(sites, request.federated)}
    if request.penalty is not None:
        records[GIVEN] = sites.sums(sites.experiment.config.loss == "balanced")
    rest = sorted(set(sites.clients).difference(*request.unseen.values()))
    found = {}
    for file, clients in (*request.unseen.items(), ("", rest)):
        for client, told in sites.ask(COMPARE, records | ({UNSEEN: _model(sites, file)} if file else {}), clients):
            found[client] = SiteComparison(name=sites.names[client], has_own=has_own[client], **told)
    return Comparisons(sites=[found[client] for client in sites.clients])


def _model(sites: Sites, file: str) -> Model:
    """Where only the head has trained, only that travels, and the sites use their cached features."""
    experiment, state = sites.experiment, read_state(Path(file))
    if experiment.config.train_only != "head":
        return {name: value.numpy() for name, value in state.items()}
    network = experiment.network
    for segment in filter(network.in_a_head, network.parameters):
        network.tensors[segment.name].detach().copy_(state[segment.name])
    return {name: np.array(array) for name, array in network.arrays().items()}
