"""From a config or the command line to a graph and its drawing."""

import json

import pytest
import typer
from matplotlib.figure import Figure
from typer.testing import CliRunner

from fedflower.base.errors import InputError
from fedflower.cli.topology import topology as topology_command
from fedflower.config import Config
from fedflower.experiment.graphs import topology_of, with_embedded_topology
from fedflower.report.graph_drawing import draw_topology
from fedflower.topologies import build


def gossip(topology, num_clients=3, **values):
    return Config.parse({"strategy": "gossip", "topology": str(topology), "num-clients": num_clients, **values})


def command(*arguments):
    app = typer.Typer(rich_markup_mode=None)
    app.command()(topology_command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


@pytest.fixture
def sites(tmp_path):
    file = tmp_path / "My sites.csv"
    file.write_text("source,target\n$\\oops$,[red]b[/x]\n[red]b[/x],c\n")
    return file


def test_a_kind_takes_its_options_from_the_config():
    topology = topology_of(gossip("Random_Regular", 12, topology_degree=3, seed=5, gossip_steps=2))
    assert (topology.matrix() != build("random-regular", 12, degree=3, seed=5).power(2).matrix()).nnz == 0


def test_an_embedded_graph_needs_no_file_and_mixes_as_often(sites):
    config = gossip(sites, gossip_steps=2)
    expected, embedded = topology_of(config), with_embedded_topology(config)
    assert topology_of(embedded).node_names == expected.node_names
    sites.unlink()
    assert topology_of(embedded).steps == 2
    assert (topology_of(embedded).matrix() != expected.matrix()).nnz == 0
    assert with_embedded_topology(embedded) is embedded


def test_only_users_gossip_graphs_are_embedded(sites):
    for config in (gossip("ring"), gossip(sites, strategy="fedavg")):
        assert with_embedded_topology(config) is config


def test_an_embedded_graph_never_overrides_a_changed_topology(sites):
    with pytest.raises(InputError, match="topology-data holds"):
        topology_of(with_embedded_topology(gossip(sites)).replace(topology="ring"))


def test_a_function_makes_the_graph():
    assert topology_of(with_embedded_topology(gossip("networkx:wheel_graph", 7))).degree == 6


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (gossip("rign"), "Did you mean 'ring'"),
        (gossip("missing.csv"), "'missing.csv' is not a kind, a file"),
        (gossip("networkx:star_graph"), "4 nodes, but num-clients = 3"),
        (gossip("networkx:empty_graph"), "disconnected"),
        (gossip("networkx:grid_2d_graph"), "number of clients"),
        (gossip("math:sqrt"), "not float"),
        (gossip("small-world", 20, topology_degree=3), "topology-degree = 3"),
        (gossip("ring", topology_data="abc"), "topology-data.*damaged"),
    ],
)
def test_bad_settings_name_their_key(config, message):
    with pytest.raises(InputError, match=message):
        topology_of(config)


@pytest.mark.parametrize(("kind", "size"), [("ring", 1), ("grid", 12), ("one-peer-exp", 9), ("star", 600)])
def test_a_drawing_shows_every_client(kind, size):
    axes = Figure().subplots()
    draw_topology(axes, build(kind, size))
    if axes.images:
        assert axes.images[0].get_array()[0].all()
    else:
        assert len(axes.collections[-1].get_offsets()) == size


def test_the_command_reports_the_spectrum():
    facts = json.loads(command("Ring", "--clients", 16, "--json"))
    assert (facts["degree"], facts["matched_fedavg_clients"], facts["collapses"]) == (2, 3, True)
    assert [facts["lambda"], facts["spectral_gap"], facts["kappa"]] == pytest.approx([0.949253, 0.050747, 51.63], 1e-4)


def test_the_command_sizes_a_file_itself_and_keeps_names_as_text(sites, tmp_path):
    output = command(sites, "--draw", tmp_path / "new" / "graph.png")
    assert "$\\oops$, [red]b[/x], c" in output
    assert "undecided" in output
    assert (tmp_path / "new" / "graph.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_refuses_bad_input(sites):
    for arguments in ([sites, "--clients", 4], ["ring", "--clients", 0], ["ring", "--draw", "graph.docx"]):
        with pytest.raises(InputError):
            command(*arguments)
