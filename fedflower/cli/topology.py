"""`fedflower topology`."""

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedflower.base.errors import InputError
from fedflower.base.text import first_few

if TYPE_CHECKING:
    from fedflower.topologies import Topology

_PICTURE_TYPES = (".png", ".svg", ".pdf")


def topology(
    source: Annotated[
        str,
        typer.Argument(
            metavar="KIND_OR_FILE",
            help="ring, grid, exp, exp-directed, star, full, one-peer-exp, random-regular, small-world, "
            "a graph file, or module:function.",
        ),
    ],
    clients: Annotated[
        int | None, typer.Option(metavar="M", help="Number of clients: 100, or as many as a file has.")
    ] = None,
    degree: Annotated[int, typer.Option(help="Neighbours in random-regular and small-world.")] = 4,
    rewiring: Annotated[float, typer.Option(help="Chance that small-world moves an edge.")] = 0.1,
    seed: Annotated[int, typer.Option(help="Seed of the random kinds.")] = 0,
    steps: Annotated[int, typer.Option(help="Mixing steps per round.")] = 1,
    draw: Annotated[Path | None, typer.Option(metavar="FILE", help="Save a drawing, as PNG, SVG or PDF.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the nodes in client order.")] = False,
    directed: Annotated[
        bool, typer.Option("--directed", help="Read a file or a function's graph as push-sum does.")
    ] = False,
) -> None:
    """Show how well a gossip graph mixes, and whether it collapses as clients join.

    \b
    Example:
      fedflower topology ring --clients 100 --draw ring.png
    """
    from fedflower.config import Config
    from fedflower.config.files import resolve_paths
    from fedflower.experiment.graphs import topology_of
    from fedflower.theory import collapse_slope, collapse_verdict, matched_clients
    from fedflower.topologies import KINDS

    if draw and draw.suffix.lower() not in _PICTURE_TYPES:
        raise InputError(f"--draw {draw}: the name must end in one of {', '.join(_PICTURE_TYPES)}.")
    values: dict[str, object] = {
        "topology-degree": degree,
        "topology-rewiring": rewiring,
        "seed": seed,
        "gossip-steps": steps,
    }
    values["strategy"] = "push-sum" if directed else "gossip"
    if clients is not None:
        values["num-clients"] = clients
    config = Config.parse({**values, **resolve_paths({"topology": source}, Path.cwd())})
    is_kind = config.topology in KINDS
    is_file = not is_kind and os.path.isfile(config.topology)
    graph = _read(config.topology, clients, directed).power(steps) if is_file else topology_of(config)
    slope = collapse_slope(config.topology, seed=seed, degree=degree, rewiring=rewiring) if is_kind else None

    facts = {
        "topology": graph.name,
        "clients": graph.num_clients,
        "degree": graph.degree,
        "steps": graph.steps,
        "lambda": graph.lambda_,
        "spectral_gap": graph.spectral_gap,
        "kappa": graph.kappa() if math.isfinite(graph.kappa()) and not graph.directed else None,
        "matched_fedavg_clients": matched_clients(graph, graph.num_clients),
        "collapse": collapse_verdict(slope),
    }
    if draw:
        from fedflower.report.graph_drawing import save_topology

        save_topology(draw.expanduser(), graph)
    if as_json:
        collapse = {"collapses": None if slope is None else slope > 0, "collapse_slope": slope}
        print(json.dumps({**facts, **collapse, "notes": graph.notes, "nodes": graph.node_names}, indent=2))
        return
    for key, value in facts.items():
        shown = "none" if value is None else f"{value:.8g}" if isinstance(value, float) else value
        print(f"{key:<24}{shown}")
    if not is_kind:
        print(f"{'nodes, from client 0':<24}{first_few(graph.node_names, 8)}")
    for note in graph.notes:
        print(f"Note: {note}")
    if draw:
        print(f"Drawing: {draw.expanduser().resolve()}")


def _read(path: str, clients: int | None, directed: bool) -> "Topology":
    from fedflower.topologies import TopologyError, read_topology

    try:
        return read_topology(path, clients, directed=directed)
    except TopologyError as error:
        raise InputError(str(error)) from None
