"""Sums over tables that have a model in each row, on the device that holds them.

Each goes through the columns in blocks, so that a model is read from memory once, however many others need it. None is
a matrix product, which a driver or a variable could round to TF32.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fedflower.strategies.mixing import runs_of
from fedflower.strategies.transport.messages import Mixture

_CPU_BLOCK, _GPU_BLOCK = 2**20, 2**24  # numbers: what a core's cache holds, and what is worth a launch


def working_bytes(like: Tensor) -> int:
    """What these sums need on that device, beside the tables."""
    return 3 * 8 * _block_numbers(like)


def mix(tables: Mapping[range, Tensor], mixtures: Sequence[Mixture], out: Tensor) -> None:
    """Row k of `out` becomes `mixtures[k]` of the clients' models. A table may lie on the host, and `out` on a GPU.

    It adds and multiplies in the order of `strategies.mixing.mix`, so on a CPU the bits are those of stored models.
    """
    terms: dict[tuple[bytes, float], int] = {}  # on the full graph, all rows have the same one
    rows = [
        [terms.setdefault((run.astype(np.int64).tobytes(), weight), len(terms)) for run, weight in runs_of(*mixture)]
        for mixture in mixtures
    ]
    runs = [np.frombuffer(run, np.int64) for run, _ in terms]
    needed = np.unique(np.concatenate(runs))
    into_terms, into_rows = _bags([np.searchsorted(needed, run) for run in runs], out), _bags(rows, out)
    weights = torch.tensor([[weight] for _, weight in terms], dtype=out.dtype).to(out.device)
    has_a_term_each = rows == [[row] for row in range(len(rows))]
    homes = sorted(tables, key=lambda home: home.start)
    shares = [(tables[home], needed[(needed >= home.start) & (needed < home.stop)] - home.start) for home in homes]
    picks = [(table, torch.from_numpy(places).to(table.device)) for table, places in shares if len(places)]
    counts = [len(places) for _, places in picks]

    for columns, block in _blocks(out, len(needed), out.dtype, len(terms)):
        for (table, places), part in zip(picks, block.split_with_sizes(counts), strict=True):
            if table.device == out.device:
                torch.index_select(table[:, columns], 0, places, out=part)
            else:
                part.copy_(table[:, columns].index_select(0, places))
        sums = _sums(block, into_terms)
        if has_a_term_each:
            torch.mul(sums, weights, out=out[:, columns])
        else:
            out[:, columns] = _sums(sums.mul_(weights), into_rows)


def sum_and_spread(table: Tensor, left_out: Sequence[int]) -> tuple[Tensor, float]:
    """The sum of the other rows, and that of their squared distances from their mean. Both are taken in float64."""
    total = table.new_empty(table.shape[1], dtype=torch.float64)
    spread, count = total.new_zeros(()), max(1, len(table) - len(left_out))
    unwanted = torch.tensor(left_out, dtype=torch.int64).to(table.device)
    for columns, block in _blocks(table, len(table), torch.float64):
        torch.sum(block.copy_(table[:, columns]).index_fill_(0, unwanted, 0), 0, out=total[columns])
        distances = block.sub_(total[columns] / count).index_fill_(0, unwanted, 0).view(-1)
        spread += torch.dot(distances, distances)
    return total, float(spread)


def _block_numbers(like: Tensor) -> int:
    return _CPU_BLOCK if like.is_cpu else _GPU_BLOCK


def _blocks(table: Tensor, rows: int, dtype: torch.dtype, further_rows: int = 0) -> Iterator[tuple[slice, Tensor]]:
    """Stretches of the table's columns, each with room for that many rows."""
    length = table.shape[1]
    width = min(length, max(64, _block_numbers(table) // (rows + further_rows) // 64 * 64))
    room = table.new_empty(rows * width, dtype=dtype)
    for start in range(0, length, width):
        yield slice(start, start + width), room[: rows * min(width, length - start)].view(rows, -1)


def _bags(groups: Sequence[Sequence[int] | np.ndarray], like: Tensor) -> tuple[Tensor, Tensor]:
    members, starts = np.concatenate(groups), np.cumsum([0, *map(len, groups[:-1])])
    return torch.from_numpy(members).to(like.device), torch.from_numpy(starts).to(like.device)


def _sums(rows: Tensor, bags: tuple[Tensor, Tensor]) -> Tensor:
    return embedding_bag(bags[0], rows, bags[1], mode="sum")
