"""A topology as one line of ASCII, which fits in a run config."""

import base64
import json
import zlib
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from .checks import TOLERANCE, TopologyError, check_mixing_matrix, check_size
from .directed import from_links
from .mixing import Circulant, Sparse
from .topology import Topology

MAX_TEXT_BYTES = 12 * 2**20
_MAX_JSON_BYTES = 256 * 2**20
_VERSION = 1


def to_text(topology: Topology) -> str:
    """Encode the graph as URL-safe base64 of compressed JSON. `from_text` restores every bit of every weight."""
    content: dict[str, Any] = {
        "version": _VERSION,
        "name": topology.name,
        "nodes": topology.node_names,
        "notes": topology.notes,
        "steps": topology.steps,
    }
    if topology.directed:
        content["directed"] = True
    if isinstance(topology.mixing, Circulant):
        content["kernels"] = topology.mixing.kernels.tolist()
    else:
        matrix = topology.mixing.matrix
        # Differences repeat where the numbers themselves do not, so they compress far better.
        content["row_lengths"] = np.diff(matrix.indptr).tolist()
        content["column_gaps"] = np.diff(matrix.indices, prepend=0).tolist()
        content["weights"] = matrix.data.tolist()
    text = base64.urlsafe_b64encode(zlib.compress(json.dumps(content, separators=(",", ":")).encode())).decode()
    if len(text) > MAX_TEXT_BYTES:
        raise TopologyError(f"The graph takes over {MAX_TEXT_BYTES // 2**20} MiB in a run config. Use fewer edges.")
    return text


def from_text(text: str) -> Topology:
    """The inverse of `to_text`, with the same checks as for a file."""
    try:
        content = json.loads(zlib.decompressobj().decompress(base64.urlsafe_b64decode(text), _MAX_JSON_BYTES))
        if content["version"] != _VERSION:
            raise TopologyError(f"The graph has format {content['version']}, and only {_VERSION} is known. Upgrade.")
        names, notes = tuple(map(str, content["nodes"])), tuple(map(str, content["notes"]))
        check_size(len(names))
        mixing = _circulant(content, len(names)) if "kernels" in content else _sparse(content, names)
        return Topology(str(content["name"]), mixing, names, notes).power(int(content["steps"]))
    except TopologyError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, zlib.error):
        raise TopologyError("The text is damaged: it is not an encoded graph.") from None


def _circulant(content: dict[str, Any], size: int) -> Circulant:
    mixing = Circulant(content["kernels"])
    rows = mixing.kernels.reshape(mixing.period, size)
    if not ((rows >= 0).all() and (abs(rows.sum(axis=1) - 1) <= TOLERANCE).all() and mixing.lambda_() < 1 - 1e-12):
        raise ValueError("not a mixing matrix")
    return mixing


def _sparse(content: dict[str, Any], names: tuple[str, ...]) -> Circulant | Sparse:
    layout = (content["weights"], np.cumsum(content["column_gaps"]), np.cumsum([0, *content["row_lengths"]]))
    matrix = csr_array(layout, shape=(len(names), len(names)), dtype=np.float64)
    matrix.check_format(full_check=True)
    if content.get("directed"):
        return from_links(matrix.T, "", names).mixing  # the shares follow from the links
    mixing = Sparse(matrix)
    check_mixing_matrix(mixing.matrix, names)
    return mixing
