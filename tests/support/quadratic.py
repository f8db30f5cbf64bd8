"""Clients that minimise sum_k h_ik (w_k - b_ik)^2 / 2, each with its own h and b. The optimum has a closed form."""

import numpy as np
import torch
from flwr.app import Message, MetricRecord

from fedflower.config import Config
from fedflower.experiment.graphs import topology_of
from fedflower.rules import LocalRule
from fedflower.strategies import Fleet, Parts, ReplyWriter, Setup, Structure, build_strategy, from_record, to_record
from tests.support.fake_grid import FakeGrid

RATE, STEPS = 0.1, 5


def problem(clients, size):
    rng = np.random.default_rng(0)
    return rng.uniform(0.5, 2, (clients, size)), rng.normal(size=(clients, size))


def optimum(clients, size):
    curvatures, targets = problem(clients, size)
    return (curvatures * targets).sum(axis=0) / curvatures.sum(axis=0)


def descend(weights, client, clients, correction=0):
    curvatures, targets = problem(clients, len(weights))
    for _ in range(STEPS):
        weights = weights - RATE * (curvatures[client] * (weights - targets[client]) + correction)
    return weights


class Quadratic(LocalRule):
    """The same objective as a local rule, for real Flower."""

    def gradients(self, images, labels):
        flat, client = self.network.flat.detach(), self.trainer.client
        curvatures, targets = (torch.tensor(rows[client]) for rows in problem(self.config.num_clients, len(flat)))
        gradient = curvatures * (flat - targets)
        return gradient.square().mean(), [gradient[segment.span].clone() for segment in self.segments]


class QuadraticRun:
    """A strategy and its clients' turns in numpy alone, on a fake grid. `absent` has pairs of round and client."""

    def __init__(self, rounds, size=64, absent=(), **settings):
        self.config, self.absent = Config.parse({"num-clients": 6, "fraction-train": 1.0, **settings}), absent
        clients, graph = self.config.num_clients, topology_of(self.config) if self.config.traits.uses_graph else None
        self.strategy = build_strategy(self.config, Setup(Fleet(clients, quorum=0), graph, Structure()))
        self.states, self.starts, self.results, self.carried = {}, {}, [], {}
        result = self.strategy.start(
            FakeGrid(self.answer, clients),
            to_record({"w": np.zeros(size)}),
            rounds,
            on_round=self.results.append,
        )
        self.final = from_record(result.arrays)["w"]
        self.traffic = [each.traffic for each in self.results]

    def answer(self, message, context):
        client, number = context.node_config["partition-id"], message.content["config"]["server-round"]
        if (number, client) in self.absent:
            raise RuntimeError("flat battery")
        kept, own = self.states.get(client, ({}, {}))
        mailbox = Parts(self.config).mailbox(message.content, 0, kept)
        turn = Parts(self.config).turn(mailbox, own, self.config, Structure(), None)
        start = turn.start()
        self.starts[number, client] = start["w"]
        trained = descend(start["w"], client, self.config.num_clients, (turn.correction() or {"w": 0})["w"])
        sent = mailbox.send(turn.finish(start | {"w": trained}, RATE * STEPS), np.random.default_rng(0))
        self.states[client] = mailbox.state, turn.state
        reply = ReplyWriter(message.content)
        reply.add(0, MetricRecord({"num-examples": 1}), sent)
        self.carried[number, client] = _bytes_in(message.content), _bytes_in(reply.content)
        return Message(reply.content, reply_to=message)


def _bytes_in(content):
    return sum(array.numpy().nbytes for record in content.array_records.values() for array in record.values())


def ring(clients):
    return (np.eye(clients) + np.roll(np.eye(clients), 1, 0) + np.roll(np.eye(clients), -1, 0)) / 3
