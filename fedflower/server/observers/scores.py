"""The observer that scores a round's model, on the server and on the devices that hold images of their own."""

import time
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from fedflower.base import machine
from fedflower.data import label_counts
from fedflower.experiment.worker import Worker
from fedflower.protocol.messages import TEST_TALLY, VALIDATION_TALLY
from fedflower.runs.scores import SiteScore, TestScores
from fedflower.runs.tally import Tally
from fedflower.server.observers.base import FinishedRound, Observer, RunContext
from fedflower.strategies import Model
from fedflower.strategies.result import Replies
from fedflower.training.scoring import classify, fixed_sample, score, tally

_GAP_SAMPLE = 2000
_MOST_SITES = 1000


class Scores(Observer):
    """Where clients train alone, each one's model is scored, and the tallies are added up."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        experiment, job, dataset = run.experiment, run.job, run.experiment.inputs.dataset
        self._scorer = dataset and Worker(self.config, experiment.network, dataset, job.mean, job.std, job.traits)
        self._label_counts = label_counts(dataset, experiment.inputs.rows[:_MOST_SITES]) if dataset else np.zeros(0)
        self._threads = machine.cores() if experiment.network.device.type == "cpu" else 1

    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        began = time.perf_counter()
        scores = self._scores(finished) if self.run.fleet.evaluates(finished.number) else {}
        finished.line["timing"]["evaluation"] = round(time.perf_counter() - began, 4)
        return scores

    def _scores(self, finished: FinishedRound) -> dict[str, Any]:
        evaluation = finished.result.evaluation
        means = evaluation.mean_metrics()
        fields: dict[str, Any] = {k: v for k, v in means.items() if not k.startswith((TEST_TALLY, VALIDATION_TALLY))}
        validated = self._told(evaluation, VALIDATION_TALLY)
        finished.validation.update({str(client): each for client, each in validated.items()})
        if self._scorer:
            test, sites = self._on_the_server(self._scorer, finished)
        else:
            told = self._told(evaluation, TEST_TALLY)
            test, sites = Tally.joined(told.values()), {c: SiteScore.measured(each) for c, each in told.items()}
        unscored = self._unscored(finished, sites)
        fields |= {"unscored": unscored} if unscored else {}
        if test.images:
            finished.scores["final"] = TestScores(finished.number, test, sites, unscored.get("test", ()))
            fields |= _test_fields(test) | self._gap(test.loss)
        if (validation := Tally.joined(finished.validation.values())).images:
            names = ("loss", "accuracy", "balanced_accuracy", "capped_balanced_accuracy")
            fields |= {f"validation_{name}": getattr(validation, name) for name in names}
        return fields

    def _unscored(self, finished: FinishedRound, sites: Collection[int]) -> dict[str, list[str]]:
        """By the kind of score, the sites whose images it lacks."""
        fleet, names = self.run.fleet, self.run.fleet.names
        kinds, silent = fleet.evaluations(finished.number), list(finished.result.evaluation.failures)
        with_own_data = [client for client in silent if fleet.roster.fingerprints.get(client, not self._scorer)]
        lacking = {
            "test": [c for c in range(self.config.num_clients) if c not in sites] if "global" in kinds else [],
            "validation": with_own_data if "validation" in kinds else [],
            "personalised": silent if "personalised" in kinds else [],
        }
        return {kind: [names[c] or str(c) for c in clients] for kind, clients in lacking.items() if clients}

    def _told(self, evaluation: Replies, prefix: str) -> dict[int, Tally]:
        replies, classes = evaluation.metrics, len(self.run.job.classes)
        tallies = {client: Tally.from_metrics(metrics, prefix, classes) for client, metrics in replies.items()}
        return {client: each for client, each in tallies.items() if each.images}

    def _on_the_server(self, scorer: Worker, finished: FinishedRound) -> tuple[Tally, dict[int, SiteScore]]:
        dataset, rows, has_own_data = scorer.dataset, scorer.test_rows, self.run.fleet.roster.fingerprints.get
        assert dataset.test is not None
        labels = dataset.test.labels[rows]
        owners = np.full(len(rows), -1) if dataset.test_owners is None else dataset.test_owners[rows]
        held_out = [own for client, own in enumerate(self.run.experiment.inputs.validation) if not has_own_data(client)]
        test_data = scorer.data(dataset.test, rows)
        validation_data = scorer.data(dataset.train, np.concatenate([rows[:0], *held_out]))
        tests, validations, sites = [], [], {}
        for model, clients in self._models(finished):
            scorer.network.load(model)
            loss_sum, predicted = classify(scorer.network, test_data, self._threads)
            tests.append(Tally.of(labels, predicted, loss_sum))
            validations += [tally(scorer.network, validation_data, self._threads)] if len(validation_data) else []
            for client in (client for client in clients if client < _MOST_SITES and not has_own_data(client)):
                if (is_own := owners == client).any():
                    sites[client] = SiteScore.measured(Tally.of(labels[is_own], predicted[is_own]))
                elif estimate := SiteScore.estimated(tests[-1], self._label_counts[client]):
                    sites[client] = estimate
        finished.validation.update({"server": Tally.joined(validations)} if validations else {})
        return Tally.joined(tests), sites

    def _models(self, finished: FinishedRound) -> Iterator[tuple[Model, range]]:
        """Each model that is scored, with the clients that would use it."""
        clients = range(self.config.num_clients)
        if not self.run.job.traits.isolated:
            return iter([(finished.model, clients)])
        return ((self.run.fleet.store.read(client), clients[client : client + 1]) for client in clients)

    def _gap(self, test_loss: float) -> dict[str, float]:
        """The gap is given only where the server knows what the model was trained on, and may tell."""
        scorer, is_private = self._scorer, self.config.dp_level != "none"
        if not scorer or is_private or self.run.job.traits.isolated or any(self.run.fleet.roster.fingerprints.values()):
            return {}
        held = np.unique(np.concatenate(self.run.experiment.inputs.rows))
        sample = scorer.data(scorer.dataset.train, fixed_sample(held, min(_GAP_SAMPLE, len(scorer.test_rows))))
        return {"generalization_gap": test_loss - score(scorer.network, sample, self._threads)[0]}


def _test_fields(test: Tally) -> dict[str, Any]:
    return {
        "test_loss": test.loss,
        "test_accuracy": test.accuracy,
        "balanced_accuracy": test.balanced_accuracy,
        "macro_f1": test.macro_f1,
        "majority_accuracy": test.majority("accuracy"),
        "majority_balanced_accuracy": test.majority("balanced_accuracy"),
        **({"imbalanced": True} if test.is_imbalanced else {}),
    }
