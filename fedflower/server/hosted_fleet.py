"""The strategies' Fleet for this app: nodes from the roster, and each client's rows and state."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedflower.base.errors import InputError
from fedflower.base.samples import sampled_blocks
from fedflower.base.text import first_few, printable
from fedflower.client.deadline import GRACE_SECONDS
from fedflower.experiment.preparation import Experiment
from fedflower.protocol.messages import HAS_STATE, STATE, TASK
from fedflower.protocol.ridge import CALIBRATION
from fedflower.runs.checkpoint import Checkpoint, checkpoint_folder
from fedflower.runs.client_states import ClientStates
from fedflower.server.budget import Budget
from fedflower.server.frozen_weights import FrozenWeights
from fedflower.server.roster import Roster
from fedflower.strategies import DROPPED_OUT, FileStore, Fleet, Model, WindowedGrid, from_record, slot_key, to_record
from fedflower.strategies.transport.records import arrays_in, configs_in, metrics_in

MESSAGE_BYTES = 64 * 2**20
MESSAGES_PER_WORKER = 3
# Flower takes a node's messages ten times a second, so a shorter one wastes time; a longer one balances badly.
_MESSAGE_SECONDS = (0.1, 8.0)
_MOST_CLIENTS_PER_MESSAGE = 128
_RESIDENT_CHECKPOINT_SECONDS = 60
_MOST_NAMED = 8
_DEVICE_START_SECONDS = 90


class HostError(RuntimeError):
    """The machine that simulates the clients has failed, which says nothing about any of them."""


def client_names(experiment: Experiment, roster: Roster) -> list[str]:
    dataset, devices = experiment.inputs.dataset, roster.names
    sites = dict(enumerate(dataset.owner_names if dataset else ()))
    return [devices.get(client) or sites.get(client, "") for client in range(experiment.config.num_clients)]


class HostedFleet(Fleet):
    store: FileStore

    def __init__(self, experiment: Experiment, roster: Roster, run_folder: Path, checkpoint: Checkpoint) -> None:
        self.config = config = experiment.config
        super().__init__(
            config.num_clients,
            seed=config.seed,
            quorum=config.quorum,
            dropout_rate=0 if config.traits.pools_data else config.dropout_rate,
            folder=checkpoint_folder(run_folder),
        )
        self.experiment, self.roster, self.run_folder = experiment, roster, run_folder
        self.states = ClientStates(checkpoint_folder(run_folder) / "state")
        self.state_rounds = dict(checkpoint.state_rounds)
        self.frozen = FrozenWeights(experiment.frozen, run_folder, checkpoint.frozen_holders)
        self.failing: set[int] = set()
        self.seconds_per_client = 1.0
        self.cohort_size = 1
        self.on_model: Callable[[int, int, Model], None] = lambda server_round, client, model: None
        self.on_sample: Callable[[int, int, np.ndarray], None] = lambda server_round, client, sample: None
        self.sampled = sampled_blocks(len(experiment.first_model["weights"]))
        self.is_resident = False
        self.seconds_to_store = 0.0
        """How long the workers last took to write their models."""
        self.samples: dict[int, np.ndarray] = {}
        """Of the models that stay in the workers."""
        self.has_the_model = True
        """Under sealed gossip, the server learns the mean only in some rounds."""
        self.budget: Budget | None = None
        # Of the checkpoint on disk, and of the one that is on its way there.
        self._checkpoint_rounds = self._upcoming_rounds = dict(checkpoint.state_rounds)
        self._turns = count()

    @property
    def shares_disk(self) -> bool:  # type: ignore[override]
        simulation = self.roster.simulation
        return bool(simulation and simulation.shares_disk and self.config.transport == "auto")

    @property
    def workers_have_gpus(self) -> bool:
        simulation = self.roster.simulation
        return bool(simulation and simulation.gpu_ids and simulation.has_cuda and self.config.device != "cpu")

    def windowed(self, grid: Grid) -> WindowedGrid:
        patience = self.config.client_timeout + GRACE_SECONDS + _DEVICE_START_SECONDS
        if not (simulation := self.roster.simulation):
            return WindowedGrid(grid, None, patience=patience, poll_seconds=0.25, spool_folder=self.store.folder)
        window = MESSAGES_PER_WORKER * simulation.workers
        most_clients = max(_MOST_CLIENTS_PER_MESSAGE, self.cohort_size, self.num_clients * self.is_resident)
        retries = int(self.config.dp_level != "image")  # a private turn that runs again must be paid for again
        return WindowedGrid(grid, window, patience=patience * most_clients, retries=retries)

    def ask_a_worker(self, grid: Grid, content: RecordDict, what: str) -> ConfigRecord:
        """Put a question that concerns no client to a worker of a simulation."""
        self.frozen.attach(content, self.shares_disk)
        (reply,) = self.windowed(grid).send_and_receive([Message(content, self.roster.hosts[0], MessageType.QUERY)])
        if reply.has_error():
            raise HostError(f"{what} broke down ({' '.join(str(reply.error.reason).split())[-300:]})")
        return configs_in(reply.content)["config"]

    def refresh(self, grid: Grid) -> None:
        self.roster.refresh(grid, self.failing)
        for client, node in self.roster.hosts.items():
            if self.frozen.checksum in self.roster.reports[node].frozen_checksums:  # from an earlier run
                self.frozen.counted(client)

    def question_begins(self, question: str) -> None:
        if self.config.dp_level != "none":
            raise InputError(f"No noise protects the answers to {question!r}, so this method cannot run privately.")

    def round_begins(self, server_round: int, clients: Sequence[int]) -> None:
        if self.budget:
            self.budget.pay_for(server_round, clients)

    def round_ended(self, failures: Mapping[int, str], metrics: Mapping[int, Mapping[str, float]]) -> None:
        self.failing = {client for client, why in failures.items() if why != DROPPED_OUT}
        seconds = [each.get("seconds_training", 0) + each.get("seconds_mixing", 0) for each in metrics.values()]
        self.seconds_per_client = sum(seconds) / len(seconds) if any(seconds) else self.seconds_per_client

    def host_failed(self, cause: str) -> None:
        if self.roster.simulation:
            raise HostError(cause)

    def why_absent(self, client: int) -> str:
        return self.roster.why_absent(client)

    @property
    def names(self) -> list[str]:
        """Each client's device name, or its site's. A client with neither has an empty name."""
        return client_names(self.experiment, self.roster)

    def describe(self, clients: Sequence[int]) -> str:
        names = self.names
        return first_few((printable(names[client]) or f"client {client}" for client in clients), _MOST_NAMED)

    def batches(self, clients: Sequence[int]) -> Iterator[tuple[int | None, list[int]]]:
        roster = self.roster
        if not roster.simulation or (len(roster.hosts) >= self.num_clients and self.cohort_size == 1):
            for client in clients:
                node = roster.hosts.get(client)
                yield node if roster.simulation or node in roster.online else None, [client]
            return
        # Simulated nodes hold nothing of a client, so with fewer nodes than clients any node serves any of them.
        done = 0
        while done < len(clients):
            size = self._batch_size(len(clients), len(clients) - done, roster.simulation.workers)
            # Whole cohorts only, so that a client's company follows from the order of the clients alone.
            size = max(1, size // self.cohort_size) * self.cohort_size
            yield roster.hosts[next(self._turns) % len(roster.hosts)], list(clients[done : done + size])
            done += size

    def evaluates(self, server_round: int) -> bool:
        is_due = self.config.evaluates(server_round) or bool(self.budget and self.budget.last_round == server_round)
        return is_due and self.has_the_model

    def is_last(self, server_round: int) -> bool:
        has_no_budget = self.budget is not None and not self.budget.allows(server_round + 1)
        return server_round == self.config.num_server_rounds or has_no_budget

    def evaluations(self, server_round: int) -> list[str]:
        if not self.evaluates(server_round):
            return []
        wanted = {
            "global": self.experiment.inputs.dataset is None,
            "validation": self.config.validation_share and any(self.roster.fingerprints.values()),
            "personalised": self.experiment.scores_personalised,
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]

    def attach(self, content: RecordDict, slot: int, client: int) -> None:
        inputs, state_round = self.experiment.inputs, self.state_rounds.get(client, 0)
        task = ConfigRecord({"state-round": state_round, "checkpoint-round": self._checkpoint_rounds.get(client, 0)})
        if (upcoming := self._upcoming_rounds.get(client, 0)) != task["checkpoint-round"]:
            task["upcoming-checkpoint-round"] = upcoming
        if own_data := self.roster.fingerprints.get(client):
            task["fingerprint"] = own_data
        elif inputs.dataset:
            # A personalised score follows the client's own labels, also where the images are pooled.
            rows = inputs.rows if "scores" in configs_in(content)["config"] else inputs.training_rows
            task["fingerprint"], task["rows"] = inputs.dataset.fingerprint, rows[client].astype("<i8").tobytes()
            if inputs.validation and configs_in(content)["config"].get("question") == CALIBRATION:
                task["validation-rows"] = inputs.validation[client].astype("<i8").tobytes()
        if self.budget and self.config.dp_level == "image":
            task.update(self.budget.instructions(client))
        if self.cohort_size > 1:
            task["cohort-size"] = self.cohort_size
        if self.shares_disk:
            task["state-folder"] = str(self.states.folder)
        elif self.roster.simulation:
            content[slot_key(STATE, slot)] = to_record(self.states.load(client, state_round))
        content[slot_key(TASK, slot)] = task
        # Any worker may serve any client, and a device that has failed may have lost its copy.
        if (
            self.roster.simulation
            or not (client in self.frozen.holders or client in self.frozen.reached)
            or client in self.failing
        ):
            self.frozen.attach(content, self.shares_disk)

    def attached_bytes(self, client: int) -> int:
        return self.frozen.bytes_for(client)

    def heard_from(self, client: int) -> None:
        self.frozen.reached.add(client)
        self.failing.discard(client)

    def delivered(self, client: int) -> None:
        self.frozen.counted(client)

    def accept(self, server_round: int, client: int, model: Model, content: RecordDict, slot: int) -> None:
        if metrics_in(content)[slot_key("metrics", slot)].get(HAS_STATE):
            self.state_rounds[client] = server_round
            if self.roster.simulation and not self.shares_disk:
                keep = [rounds.get(client, 0) for rounds in (self._checkpoint_rounds, self._upcoming_rounds)]
                self.states.prune(client, server_round, keep)
                self.states.save(client, server_round, from_record(arrays_in(content)[slot_key(STATE, slot)]))
        if not self.is_resident:
            self.on_sample(server_round, client, model["weights"][self.sampled.reshape(-1)])
            self.on_model(server_round, client, model)

    def accept_unseen(self, server_round: int, reports: Mapping[int, Mapping[str, float]]) -> None:
        """These clients' hidden models will count."""
        self.state_rounds |= {client: server_round for client, metrics in reports.items() if metrics.get(HAS_STATE)}

    def sample_of(self, client: int) -> np.ndarray:
        """The `sampled` weights of a client's model from the last round."""
        if client in self.samples:
            return self.samples[client]
        blocks = np.empty(self.sampled.shape, self.experiment.first_model["weights"].dtype)
        with self.store.block_reader() as read:
            for start, block in zip(self.sampled[:, 0].tolist(), blocks, strict=True):
                read(client, "weights", start, block)
        return blocks.reshape(-1)

    @property
    def checkpoint_seconds(self) -> float:
        """Unless the user has said how often, storing resident models may take a twentieth of the time."""
        if self.config.checkpoint_seconds or self.config.checkpoint_every > 1 or not self.is_resident:
            return self.config.checkpoint_seconds
        return max(_RESIDENT_CHECKPOINT_SECONDS, 20 * self.seconds_to_store)

    def checkpoint_taken(self) -> None:
        self._upcoming_rounds = dict(self.state_rounds)

    def checkpoint_committed(self) -> None:
        """The one that was last taken is on disk."""
        self.store.pin()
        for client, server_round in self._upcoming_rounds.items() - self._checkpoint_rounds.items():
            self.states.prune(client, server_round)
        self._checkpoint_rounds = self._upcoming_rounds

    def _batch_size(self, total: int, remaining: int, workers: int) -> int:
        """Large at first and small at the end, so that the workers finish together."""
        shortest, longest = (math.ceil(seconds / self.seconds_per_client) for seconds in _MESSAGE_SECONDS)
        if self.experiment.cost.clients_at_once == 1:
            wanted = longest
        else:
            wanted = min(max(remaining // (2 * workers), shortest), longest, math.ceil(total / workers))
        size = self.experiment.model_bytes
        if not self.shares_disk:
            size = size * self.experiment.cost.most_models_received + self.experiment.state_bytes
        return max(1, min(wanted, MESSAGE_BYTES // (size + self.experiment.sums_bytes), _MOST_CLIENTS_PER_MESSAGE))
