"""The matrix of one mixing step, stored in one of two ways."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from .checks import MAX_EDGES, TopologyError
from .spectra import directed_lambda, symmetric_lambda

Row = tuple[np.ndarray, np.ndarray]
_MAX_ENTRIES = 25 * MAX_EDGES


class Circulant:
    """A cycle of steps in which every row is row 0, shifted around a ring or a torus.

    Only row 0 of each step is kept, as a kernel in the shape of the ring or torus. So even the full graph takes
    O(m) memory, and the eigenvalues are the kernel's Fourier transform.
    """

    def __init__(self, kernels: Sequence[np.ndarray]) -> None:
        self.kernels = np.array(kernels, dtype=np.float64)
        self.shape = self.kernels.shape[1:]
        self.size = int(self.kernels[0].size)
        self.period = len(self.kernels)
        self._products: dict[tuple[int, int], tuple[tuple[np.ndarray, ...], np.ndarray]] = {}

    def in_degrees(self, step: int) -> np.ndarray:
        return np.full(self.size, np.count_nonzero(self.kernels[step % self.period].ravel()[1:]))

    def row(self, client: int, first_step: int, steps: int) -> Row:
        offsets, weights = self._product(first_step, steps)
        place = np.unravel_index(client, self.shape)
        shifted = tuple(offset + start for offset, start in zip(offsets, place, strict=True))
        sources = np.ravel_multi_index(shifted, self.shape, mode="wrap")
        order = np.argsort(sources, kind="stable")
        return np.asarray(sources)[order], weights[order]

    def lambda_(self) -> float:
        # Over a cycle, the root mean square bounds the contraction per step. For one step it is lambda itself.
        spectra = np.array([abs(np.fft.fftn(kernel)).ravel()[1:] for kernel in self.kernels])
        return float(np.sqrt((spectra**2).mean(axis=0)).max(initial=0))

    def _product(self, first_step: int, steps: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        key = (first_step % self.period, steps)
        if key not in self._products:
            product = self.kernels[key[0]]
            for step in range(first_step + 1, first_step + steps):
                product = _convolve(product, self.kernels[step % self.period])
            self._products[key] = (product.nonzero(), product[product.nonzero()])
        return self._products[key]


class Sparse:
    """Any fixed symmetric matrix."""

    period = 1

    def __init__(self, matrix: csr_array) -> None:
        self.matrix = csr_array(matrix, dtype=np.float64, copy=True)
        self.matrix.sum_duplicates()
        self.matrix.eliminate_zeros()
        self.size = int(matrix.shape[0])

    def in_degrees(self, step: int) -> np.ndarray:
        return self._degrees.copy()

    def row(self, client: int, first_step: int, steps: int) -> Row:
        span = slice(*self.matrix.indptr[client : client + 2])
        sources, weights = self.matrix.indices[span], self.matrix.data[span]
        if steps > 1:
            # Row by row, since a power of a sparse matrix can be dense.
            product = csr_array((weights, sources, [0, len(sources)]), shape=(1, self.size))
            for _ in range(steps - 1):
                product = product @ self.matrix
            product.sort_indices()
            sources, weights = product.indices, product.data
        return sources.astype(np.int64), weights.copy()

    def lambda_(self) -> float:
        return symmetric_lambda(self.matrix)

    @cached_property
    def _degrees(self) -> np.ndarray:
        return np.diff(self.matrix.indptr).astype(np.int64) - (self.matrix.diagonal() != 0)


class Directed(Sparse):
    """Push-sum's shares on a directed graph. The columns sum to 1, and the rows need not."""

    def lambda_(self) -> float:
        return directed_lambda(self.matrix)


def stack_rows(mixing: Circulant | Sparse, first_step: int, steps: int) -> csr_array:
    rows, starts = [], [0]
    for client in range(mixing.size):
        rows.append(mixing.row(client, first_step, steps))
        starts.append(starts[-1] + len(rows[-1][0]))
        if starts[-1] > _MAX_ENTRIES:
            raise TopologyError(f"The matrix has more than {_MAX_ENTRIES:,} entries. Read it row by row.")
    sources, weights = (np.concatenate(part) for part in zip(*rows, strict=True))
    return csr_array((weights, sources, starts), shape=(mixing.size, mixing.size))


def _convolve(product: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    # Direct sums keep zeros exact, where a Fourier transform would make every client a neighbour.
    if (product == product.flat[0]).all():
        return product
    result = np.zeros_like(product)
    for offset in zip(*kernel.nonzero(), strict=True):
        result += kernel[offset] * np.roll(product, offset, axis=tuple(range(kernel.ndim)))
    return result
