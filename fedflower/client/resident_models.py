"""The models of a worker's own clients, which stay on its device from round to round."""

import math
import mmap
import os
import time
import weakref
from collections.abc import Collection

import numpy as np
import torch
from flwr.app import RecordDict
from torch import Tensor

from fedflower.base.samples import sampled_blocks
from fedflower.client.resident_mixing import mix, sum_and_spread
from fedflower.protocol.residence import TOTALS, Answer, Order
from fedflower.strategies import Model, ReplyWriter, clients_of, to_record
from fedflower.strategies.arrays import NOT_FINITE
from fedflower.strategies.transport.messages import has_neighbours, mixture_of, store_of


class ResidentModels:
    """Two tables with a row per client: the last round's models, and those that this round mixes and trains.

    Other workers read models from shared memory. On a CPU the tables themselves lie there, so nothing is copied.
    """

    def __init__(self, order: Order, content: RecordDict, like: Tensor) -> None:
        """`content` names the stored models, and `like` is one on the device."""
        self.home, self.last_round = order.homes[order.home], 0
        shape, has_company = (len(self.home), len(like)), len(order.homes) > 1
        self._shared = [_SharedTable(shape, like.dtype) for _ in range((1 + like.is_cpu) * has_company)]
        is_direct = like.is_cpu and has_company
        self._last, self._next = (self._shared[k].rows if is_direct else like.new_empty(shape) for k in range(2))
        self._others: dict[str, Tensor] = {}
        self._sampled = torch.from_numpy(sampled_blocks(len(like)).reshape(-1)).to(like.device)

        store, staging = store_of(content), torch.empty(len(like), dtype=like.dtype)
        assert store is not None
        is_shared = order.first_model_only
        with store.block_reader() as read:
            for row, client in enumerate(self.home[: 1 if is_shared else None]):
                read(0 if is_shared else client, "weights", 0, staging.numpy())
                self._last[row].copy_(staging)
        if is_shared:
            self._last[1:] = self._last[0]

    def show(self, clients: Collection[int]) -> str:
        """Let other workers read these clients' last models. Returns where."""
        if self._last.is_cpu:
            return next(table.path for table in self._shared if table.rows is self._last)
        (table,) = self._shared
        for client in clients:
            table.rows[client - self.home.start].copy_(self._last[client - self.home.start])
        return table.path

    def mix(self, order: Order, content: RecordDict) -> None:
        """Give each client in the message the model that it starts from. A gone worker's table is not found."""
        began, tables = time.perf_counter(), {self.home: self._last}
        for home, path in zip(order.homes, order.places, strict=False):
            if home != self.home:
                if path not in self._others:
                    self._others[path] = _mapped(path, (len(home), self._last.shape[1]), self._last.dtype)
                tables[home] = self._others[path]
        mixtures = [(np.array([client]), np.ones(1)) for client in self.home]
        for slot, client in enumerate(clients_of(content)):
            if has_neighbours(content, slot) and (mixture := mixture_of(content, slot)):
                mixtures[client - self.home.start] = mixture
        mix(tables, mixtures, self._next)
        float(self._next[-1, -1])  # waits for a GPU, or mixing would be timed as training
        self._order, self.seconds_per_mix = order, (time.perf_counter() - began) / len(clients_of(content))

    def start_of(self, client: int) -> tuple[Model, Tensor]:
        """The client's mixed counters and weights. Its trained weights go back into that row."""
        return _counters_of(client, self._order), self._next[client - self.home.start]

    def end_round(self, order: Order, content: RecordDict, reply: ReplyWriter) -> Answer:
        """Keep the sound models, and tell the server their sum. A client that failed keeps its last model."""
        slots = {client - self.home.start: slot for slot, client in enumerate(clients_of(content))}
        counted = {row for row, slot in slots.items() if reply.has_sound_metrics(slot)}
        total, spread = sum_and_spread(self._next, self._rows_but(counted))
        if not math.isfinite(spread):  # only then is it worth a look at each model
            for row in [row for row in counted if not self._next[row].isfinite().all()]:
                reply.fail(slots[row], NOT_FINITE)
                counted.remove(row)
            total, spread = sum_and_spread(self._next, self._rows_but(counted))
        for row in slots.keys() - counted:
            self._next[row].copy_(self._last[row])

        # A single worker has the whole mean, which is half the size of a sum in float64.
        totals = {"sum": total} if len(order.homes) > 1 else {"mean": (total / len(counted)).to(self._next.dtype)}
        totals["samples"] = self._next.index_select(1, self._sampled)
        reply.content[TOTALS] = to_record({name: values.cpu().numpy() for name, values in totals.items()})
        self._last, self._next = self._next, self._last
        self.last_round = int(str(content["config"]["server-round"]))
        return Answer(home=order.home, counted=[self.home[row] for row in sorted(counted)], spread=spread)

    def model(self, client: int, order: Order) -> Model:
        return {"weights": self._last[client - self.home.start].cpu().numpy()} | _counters_of(client, order)

    def _rows_but(self, rows: Collection[int]) -> list[int]:
        return [row for row in range(len(self.home)) if row not in rows]


def _counters_of(client: int, order: Order) -> Model:
    return {"counters": np.array(order.counters[client], dtype=np.int64)} if order.counters else {}


class _SharedTable:
    """Memory without a name, so that a killed run leaves none behind, and a container's small /dev/shm is no limit."""

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype) -> None:
        descriptor = os.memfd_create("fedflower-models")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, math.prod(shape) * dtype.itemsize)
        self.path = f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"
        self.rows = _mapped(self.path, shape, dtype)


def _mapped(path: str, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype).view(shape)
