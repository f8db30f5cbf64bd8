"""One client in one message: its state, what it received, its task for the worker, and what it sends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np
from flwr.app import RecordDict, UserConfig

from fedflower.base.errors import InputError
from fedflower.base.seeds import generator
from fedflower.client.causes import TellableError
from fedflower.client.equipment import Equipment
from fedflower.client.state import state_folder
from fedflower.experiment.worker import Task, Trained
from fedflower.privacy import accounting
from fedflower.protocol.messages import COUNT, NOISE, STATE, TASK, TURNS_PAID
from fedflower.runs.client_states import ClientStates
from fedflower.strategies import Model, Turn, clients_of, from_record, part_of, slot_key, to_record, with_part
from fedflower.strategies.messages import Encoded
from fedflower.strategies.registry import open_mailbox

# These parts of a client's state are the strategy's. The rest is the local rule's.
_TURN, _MAILBOX = "strategy/turn", "strategy/mailbox"


class StorageError(Exception):
    """The machine could not read or write what a client keeps or sends."""

    @classmethod
    @contextmanager
    def around(cls) -> Iterator[None]:
        try:
            yield
        except (OSError, InputError) as error:
            raise cls(str(error)) from error


class Visit:
    def __init__(
        self,
        equipment: Equipment,
        content: RecordDict,
        slot: int,
        node_config: UserConfig,
        handed_on: Model | None = None,
    ) -> None:
        self.equipment, self.content, self.slot = equipment, content, slot
        self.client = clients_of(content)[slot]
        self.server_round = cast(int, content.config_records["config"]["server-round"])
        self.has_state = 0
        self._instructions = content.config_records[slot_key(TASK, slot)]
        if self._instructions["fingerprint"] != equipment.fingerprint:
            raise InputError("its data differs from the data that the run began with")
        shared = self._instructions.get("state-folder")
        self._states = ClientStates(Path(str(shared)) if shared else state_folder(node_config, equipment.job.run_id))
        self._state_travels = slot_key(STATE, slot) in content  # as on a Ray cluster
        self._handed_on = handed_on

    def task(self) -> Task:
        equipment, state = self.equipment, self._load_state()
        config, structure = equipment.job.config, equipment.structure
        self._mailbox = open_mailbox(config, structure, self.content, self.slot, part_of(state, _MAILBOX))
        self._mailbox.cache, self._mailbox.handed_on = equipment.sums, self._handed_on
        self.turn = equipment.turn(self._mailbox, part_of(state, _TURN), config, structure)
        self._start = equipment.job.layout.conform(self.turn.start())
        if "rows" in self._instructions:
            rows = np.frombuffer(cast(bytes, self._instructions["rows"]), "<i8")
        else:
            rows = equipment.own_rows
        rule_state = with_part(with_part(state, _TURN, {}), _MAILBOX, {})
        noise, count = cast(float, self._instructions.get(NOISE, 0.0)), cast(int, self._instructions.get(COUNT, 0))
        return Task(self.client, self.server_round, rows, self._start, rule_state, self.turn.correction(), noise, count)

    def pay_for(self, task: Task) -> None:
        """A device enters a private turn in its own books before it trains, so that a repeated message counts too."""
        job, budget = self.equipment.job, self.equipment.budget
        if job.count_epsilon and not task.count:
            raise budget.refusal() if budget and budget.epsilon else TellableError("the server lacks its noised count")
        if budget and job.config.dp_level == "image":
            turn = accounting.Turn.of_images(job.config, task.count or len(task.rows), task.noise_multiplier)
            self.turn.metrics[TURNS_PAID] = budget.pay(job.config, job.run_id, self.client, turn)

    def finish(self, trained: Trained, reply: RecordDict) -> Model | Encoded:
        """Stores the client's state, and returns what it sends."""
        model = self._start | trained.model
        if type(self.turn).finish is not Turn.finish:
            # The worker's next client overwrites the trained weights, and the turn may keep them.
            model = {name: array.copy() for name, array in model.items()}
            model = self.equipment.job.layout.conform(self.turn.finish(model, trained.rate_sum))
        rng = generator(self.equipment.job.config.seed, "codec", self.server_round, self.client)
        sent = self._mailbox.send(model, rng)
        state = with_part(with_part(trained.state, _TURN, self.turn.state), _MAILBOX, self._mailbox.state)
        if state:
            self._store_state({name: np.asarray(array) for name, array in state.items()}, reply)
        self.has_state = int(bool(state))
        return sent

    def _load_state(self) -> Model:
        if self._state_travels:
            return from_record(self.content.array_records[slot_key(STATE, self.slot)])
        with StorageError.around():
            return self._states.load(self.client, cast(int, self._instructions["state-round"]))

    def _store_state(self, state: Model, reply: RecordDict) -> None:
        if self._state_travels:
            reply[slot_key(STATE, self.slot)] = to_record(state)
            return
        # The server may never count this round, so the last one that it counted stays, as does the checkpoint's.
        kept = ("state-round", "checkpoint-round", "upcoming-checkpoint-round")
        keep = [cast(int, self._instructions.get(key, 0)) for key in kept]
        with StorageError.around():
            self._states.prune(self.client, self.server_round, keep)
            self._states.save(self.client, self.server_round, state)
