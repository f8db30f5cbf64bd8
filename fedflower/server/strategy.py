"""The strategy that a config names."""

from fedflower.experiment.preparation import Experiment
from fedflower.strategies import CyclicTransfer, FedAvg, Fleet, Gossip, PFedLA, RoundStrategy


def build_strategy(experiment: Experiment, fleet: Fleet) -> RoundStrategy:
    config, topology = experiment.config, experiment.inputs.topology
    if topology is not None:
        return Gossip(topology, fleet)
    if config.strategy == "cyclic":
        return CyclicTransfer(fleet, config.round_timeout or None)
    if config.strategy == "pfedla":
        layers = [("weights", slice(layer[0].span.start, layer[-1].span.stop)) for layer in experiment.network.layers()]
        return PFedLA(fleet, config.fraction_train, config.clients_per_round, config.pfedla_learning_rate, layers)
    return FedAvg(fleet, config.fraction_train, config.clients_per_round, config.weighting)
