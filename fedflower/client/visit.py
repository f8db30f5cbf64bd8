"""One client in one message: its state, what it received, its task for the worker, and what it sends."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from flwr.app import RecordDict, UserConfig
from torch import Tensor

from fedflower.base.errors import InputError
from fedflower.base.seeds import generator
from fedflower.client.causes import TellableError
from fedflower.client.loaded_run import LoadedRun
from fedflower.client.state import state_folder
from fedflower.client.unsealing import opened
from fedflower.experiment.worker import Task, Trained
from fedflower.privacy.accounting import Release
from fedflower.protocol.messages import COUNT, NOISE, STATE, TASK, TURNS_PAID
from fedflower.runs.client_states import ClientStates
from fedflower.strategies import Model, clients_of, from_record, part_of, slot_key, to_record, with_part
from fedflower.strategies.arrays import without_parts
from fedflower.strategies.transport.messages import Encoded
from fedflower.strategies.transport.records import arrays_in, configs_in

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
        run: LoadedRun,
        content: RecordDict,
        slot: int,
        node_config: UserConfig,
        handed_on: Model | None = None,
        place: Tensor | None = None,
    ) -> None:
        """`place` has the weights of a resident model, and `handed_on` the rest."""
        self.run, self.content, self.slot, self.node_config = run, content, slot, node_config
        self.client = clients_of(content)[slot]
        self.server_round = cast(int, configs_in(content)["config"]["server-round"])
        self.has_state = 0
        self._instructions = configs_in(content)[slot_key(TASK, slot)]
        if self._instructions["fingerprint"] != run.fingerprint:
            raise InputError("its data differs from the data that the run began with")
        shared = self._instructions.get("state-folder")
        self._states = ClientStates(Path(str(shared)) if shared else state_folder(node_config, run.job.run_id))
        self._state_travels = slot_key(STATE, slot) in content  # as on a Ray cluster
        self._handed_on, self._place = handed_on, place

    def answer(self, question: str) -> Mapping[str, Any]:
        self._open(self._load_state())
        return self.turn.answer(question)

    def task(self) -> Task:
        self._open(state := self._load_state())
        self._start = self.run.job.layout.conform(self.turn.start()) if self._place is None else self.turn.start()
        rule_state, correction = with_part(with_part(state, _TURN, {}), _MAILBOX, {}), self.turn.correction()
        terms = self.client, self.server_round, self.rows, self._start, rule_state, correction, *self.private_terms
        return Task(*terms, place=self._place)

    @property
    def private_terms(self) -> tuple[float, int]:
        """The noise multiplier, and the noised count."""
        return cast(float, self._instructions.get(NOISE, 0.0)), cast(int, self._instructions.get(COUNT, 0))

    def pay(self, images: int) -> dict[str, float]:
        """A device enters a private turn in its own books before it trains, so that a repeated message counts too."""
        job, budget, (noise_multiplier, count) = self.run.job, self.run.budget, self.private_terms
        if job.count_epsilon and not count:
            raise budget.refusal() if budget and budget.epsilon else TellableError("the server lacks its noised count")
        if not (budget and job.config.dp_level == "image"):
            return {}
        release = Release.of_images(job.config, count or images, noise_multiplier)
        return {TURNS_PAID: budget.pay(job.config, job.run_id, self.client, release)}

    def finish(self, trained: Trained, reply: RecordDict) -> Model | Encoded:
        """Stores the client's state, and returns what it sends."""
        model, job = self._start | trained.model, self.run.job
        if job.has_own_turn:
            # The worker's next client overwrites the trained weights, and the turn may keep them.
            model = self.turn.finish({name: array.copy() for name, array in model.items()}, trained.rate_sum)
            layout = job.layout if self.turn.sends_parts else job.layout.without_parts()
            model = layout.conform(model if self.turn.sends_parts else without_parts(model))
        rng = generator(job.config.seed, "codec", self.server_round, self.client)
        sent = self._mailbox.send(model, rng)
        state = with_part(with_part(trained.state, _TURN, self.turn.state), _MAILBOX, self._mailbox.state)
        if state:
            self._store_state({name: np.asarray(array) for name, array in state.items()}, reply)
        self.has_state = int(bool(state))
        return sent

    def _open(self, state: Model) -> None:
        run, content = self.run, self.content
        if run.job.is_blind and run.job.traits.uses_graph:
            # Scoring follows its round, and training the one before.
            last_round = self.server_round - ("scores" not in configs_in(content)["config"])
            content = opened(content, run.membership.member(self.client), last_round, run.job.layout)
        self._mailbox = run.parts.mailbox(content, self.slot, part_of(state, _MAILBOX))
        self._mailbox.cache, self._mailbox.handed_on = run.sums, self._handed_on
        loss_of = partial(run.worker.loss_of, self.client, self.rows)
        self.turn = run.turn(self._mailbox, part_of(state, _TURN), run.job.config, run.structure, loss_of)

    @property
    def rows(self) -> np.ndarray:
        if "rows" in self._instructions:
            return np.frombuffer(cast(bytes, self._instructions["rows"]), "<i8")
        return self.run.own_rows[: 0 if self._is_left_out else None]

    @property
    def validation_rows(self) -> np.ndarray:
        if "validation-rows" in self._instructions:
            return np.frombuffer(cast(bytes, self._instructions["validation-rows"]), "<i8")
        return self.run.own_validation_rows[: 0 if self._is_left_out else None]

    @property
    def _is_left_out(self) -> bool:
        return self.client in self.run.job.config.left_out

    def _load_state(self) -> Model:
        if self._state_travels:
            return from_record(arrays_in(self.content)[slot_key(STATE, self.slot)])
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
