"""What each round will send and train on, foreseen without training. It assumes that every client answers."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from fedflower.base.seeds import generator
from fedflower.clock.rounds import Clock, Transfers
from fedflower.experiment.preparation import Experiment
from fedflower.strategies import STRATEGIES, Fleet
from fedflower.strategies.arrays import model_bytes

_EXCHANGES_OF_A_SUM = 5


class Forecast:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.config = experiment, experiment.config
        self._strategy = experiment.build_strategy(Fleet(self.config.num_clients, seed=self.config.seed))
        sizes, batch = np.array([len(rows) for rows in experiment.inputs.training_rows]), self.config.batch_size
        passes, steps_left = np.divmod(self.config.local_steps, np.maximum(1, -(-sizes // batch)))
        self._images = (
            passes * sizes + steps_left * batch if self.config.local_steps else self.config.local_epochs * sizes
        )

    def transfers(self, server_round: int) -> Transfers:
        experiment, topology, whole = self.experiment, self.experiment.inputs.topology, self.experiment.model_bytes
        is_known = self.config.strategy in STRATEGIES  # a user's may be able to select only once it has begun
        clients = np.array(
            self._strategy.select(server_round) if is_known else range(experiment.cost.clients), dtype=int
        )
        down, up = np.full(len(clients), whole), np.full(len(clients), self._upload_bytes)
        if self.config.traits.is_baseline:
            down, up = 0 * down, 0 * up
        elif topology and server_round > 1:
            models = np.diff(topology.matrix(server_round).indptr)[clients]
            down = (models - 1) * up if experiment.is_compressed else models * whole
        if server_round == 1 and experiment.sums_bytes and not self.config.traits.is_baseline:
            down, up = down + 2 * whole + experiment.sums_bytes, up + experiment.sums_bytes
        exchanges = 1
        if self.config.blind_server == "on":
            is_summed = not self.config.is_ridge and (not topology or self.config.evaluates(server_round))
            ridge_sums = (2 + (self.config.loss == "balanced")) * (server_round == 1 and self.config.fits_ridge)
            exchanges = _EXCHANGES_OF_A_SUM * (is_summed + ridge_sums) + (bool(topology) and not is_summed)
            up = up + whole * (is_summed and bool(topology))
        if self.config.is_ridge:
            sizes = np.array([len(rows) for rows in experiment.inputs.training_rows])
            return Transfers(clients, down - whole, up - whole, sizes, exchanges)
        return Transfers(clients, down, up, self._images[clients], exchanges)

    def timed_rounds(self) -> Iterator[dict[str, Any]]:
        """The clock's fields for round 1, 2 and so on, as far as they are asked for. The config must have links."""
        links = self.experiment.inputs.links()
        assert links is not None
        clock, known = Clock(links, self.config.traits, None, self.config.round_overhead), dict[str, dict[str, Any]]()
        first_download = 0 if self.config.traits.is_baseline else model_bytes(self.experiment.frozen)
        frozen_bytes = np.full(self.config.num_clients, first_download)
        for server_round in range(1, self.config.num_server_rounds + 1):
            transfers = self.transfers(server_round)
            transfers.down[:] += frozen_bytes[transfers.clients]
            frozen_bytes[transfers.clients] = 0
            if (key := str(transfers.to_json())) not in known:
                known[key] = clock.fields(transfers, server_round)
            yield known[key]

    @cached_property
    def _upload_bytes(self) -> int:
        compressor, layout = self._strategy.loop.compressor, self.experiment.layout
        layout = layout if self._strategy.client_turn.sends_parts else layout.without_parts()
        if compressor is None:
            return layout.nbytes
        rng = generator(0, "forecast")
        change = {name: rng.standard_normal(shape).astype(dtype) for name, dtype, shape in layout.entries}
        return model_bytes(compressor.encode(change, rng))
