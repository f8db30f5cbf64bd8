"""From a config or the command line to a graph and its drawing."""

import itertools
import json
from unittest.mock import Mock

import numpy as np
import pytest
import typer
from matplotlib.figure import Figure
from PIL import Image
from typer.testing import CliRunner

from fedflower.base.errors import InputError
from fedflower.cli.topology import topology as topology_command
from fedflower.config import Config
from fedflower.experiment import graphs
from fedflower.experiment.graphs import match_graph_to_names, topology_of, with_embedded_topology, with_stored_graph
from fedflower.experiment.inputs import Inputs
from fedflower.report.graph_drawing import draw_topology
from fedflower.topologies import build
from tests.support import in_process
from tests.support.graphs import links_of
from tests.support.real_flower import environment, fedflower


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


def test_a_run_reads_its_file_once_and_decodes_it_once(sites, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "read_topology", read := Mock(wraps=graphs.read_topology))
    graphs._decoded.cache_clear()
    settings = {"strategy": "gossip", "topology": str(sites), "num-clients": 3, "num-server-rounds": 1, "report": False}
    run = in_process.run(tmp_path / "run", settings | {"model": "fedflower.models.probe:probe"})
    assert (run.status, read.call_count, graphs._decoded.cache_info().misses) == ("finished", 1, 1)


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


def test_the_command_survives_a_terminal_without_the_names_letters(graph):
    done = fedflower("topology", graph("Zürich,Oslo\n").topology, env=environment(PYTHONIOENCODING="ascii"))
    assert (done.returncode, "Oslo, Z\\xfcrich" in done.stdout) == (0, True)


def test_the_command_refuses_bad_input(sites):
    for arguments in ([sites, "--clients", 4], ["ring", "--clients", 0], ["ring", "--draw", "graph.docx"]):
        with pytest.raises(InputError):
            command(*arguments)


STAR = ",west,east,north\nwest,0,1,1\neast,1,0,0\nnorth,1,0,0\n"


def hub(config):
    return int(topology_of(config).step_degrees().argmax())


@pytest.fixture
def graph(tmp_path):
    def config_with(content, name="graph.csv", **values):
        (tmp_path / name).write_text(content)
        return gossip(tmp_path / name, **values)

    return config_with


@pytest.fixture
def site_folders(tmp_path):
    for site, label, number in itertools.product(("east", "north", "west"), ("cat", "dog"), range(5)):
        (folder := tmp_path / "sites" / site / label).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((8, 8), 50).save(folder / f"{number}.png")
    return {"dataset": str(tmp_path / "sites"), "partition": "natural"}


def test_site_folders_meet_the_nodes_of_their_names(graph, site_folders):
    config = graph(STAR, **site_folders)
    inputs = Inputs.load(config)
    assert inputs.topology.node_names == inputs.dataset.owner_names == ("east", "north", "west")
    assert inputs.topology.step_degrees().tolist() == [1, 1, 2]
    assert hub(inputs.config) == 2
    assert Inputs.load(inputs.config).config == inputs.config


def test_a_resumed_run_keeps_the_order_that_it_stored(graph, site_folders):
    stored = with_embedded_topology(graph(STAR, **site_folders))
    resumed = Inputs.load(stored, Inputs.load(stored).rows)
    assert (resumed.config, resumed.topology.node_names) == (stored, ("west", "east", "north"))


@pytest.mark.parametrize(
    ("content", "names", "expected"),
    [
        (STAR, ["North", "WEST", "East"], 1),
        ("west,east,north\n0,1,1\n1,0,0\n1,0,0\n", ["east", "north", "west"], 2),
        ("Zürich,a\nZürich,b\n", ["Zu\u0308rich", "b", "a"], 0),
        (",30,7,12\n30,0,1,1\n7,1,0,0\n12,1,0,0\n", ["007", "012", "030"], 2),
        (",3,1,2\n3,0,1,1\n1,1,0,0\n2,1,0,0\n", ["site1", "site2", "site3"], 2),
        ("1,2\n1,3\n", ["3", "2", "1"], 2),
        ("1,0\n1,2\n", ["a", "b", "c"], 1),
        ("0,1,1\n1,0,0\n1,0,0\n", ["1", "2", "5"], 0),
    ],
)
def test_the_hub_goes_to_the_client_that_the_graph_means(graph, content, names, expected):
    assert hub(match_graph_to_names(graph(content), names)) == expected


def test_given_weights_follow_their_nodes(graph):
    config = graph(",c,a,b\nc,0.75,0.25,0\na,0.25,0.25,0.5\nb,0,0.5,0.5\n", gossip_steps=2)
    matched = match_graph_to_names(config, ["a", "b", "c"])
    expected = np.array([[0.25, 0.5, 0.25], [0.5, 0.5, 0], [0.25, 0, 0.75]])
    np.testing.assert_allclose(topology_of(matched).matrix().toarray(), expected @ expected)


@pytest.mark.parametrize(
    ("content", "names", "message"),
    [
        (STAR, ["east", "nort", "west"], r"No client is called 'north'\. Did you mean 'nort'.*no node for 'nort'"),
        (STAR, ["a", "b", "c"], "'west', 'east', 'north'.*no node for 'a'"),
        (STAR, ["east", "north", "south", "west"], "no node for 'south'"),
        (STAR, ["east", "East", "west"], "look alike"),
        ("1,2\n2,3\n", ["1", "2", "5"], "called '3'.*no node for '5'"),
        ("101,205\n205,300\n", ["a", "b", "c"], "called '101'"),
    ],
)
def test_a_name_on_one_side_only_is_refused(graph, content, names, message):
    with pytest.raises(InputError, match=message):
        match_graph_to_names(graph(content), names)


def test_kinds_and_fedavg_have_no_names_to_match(sites):
    for config in (gossip("star"), gossip(sites, strategy="fedavg")):
        assert match_graph_to_names(config, ["a", "b", "c"]) is config


def test_a_stored_run_is_recognised_in_any_order_but_not_with_another_graph(graph):
    config = graph(STAR)
    for stored in (with_embedded_topology(config), match_graph_to_names(config, ["east", "north", "west"])):
        assert with_stored_graph(config, stored) == stored
    assert with_stored_graph(graph("east,west\neast,north\n"), stored) != stored


ONE_WAY = ",west,east,north\nwest,0,1,1\neast,0,0,1\nnorth,1,0,0\n"


def test_directed_links_follow_their_sites(graph, site_folders):
    inputs = Inputs.load(config := graph(ONE_WAY, strategy="push-sum", **site_folders))
    assert inputs.topology.node_names == ("east", "north", "west")
    assert links_of(inputs.topology) == {("west", "east"), ("west", "north"), ("east", "north"), ("north", "west")}
    assert with_stored_graph(config, inputs.config) == inputs.config
    with pytest.raises(InputError, match="not symmetric"):
        topology_of(graph(ONE_WAY))


@pytest.mark.parametrize(("stored", "wanted"), [("gossip", "push-sum"), ("push-sum", "gossip")])
def test_a_stored_graph_serves_only_strategies_that_read_it_alike(graph, stored, wanted):
    config = with_embedded_topology(graph("a,b\nb,c\nc,a\n", strategy=stored))
    assert len(links_of(topology_of(config))) == (6 if stored == "gossip" else 3)
    with pytest.raises(InputError, match=f'strategy = {wanted} reads links as.*topology-data = ""'):
        Inputs.load(config.replace(strategy=wanted))


def test_an_arrow_points_from_sender_to_receiver(graph):
    draw_topology(axes := Figure().subplots(), topology_of(graph(ONE_WAY, strategy="push-sum")))
    *_, arrows, nodes = axes.collections
    west, east, north = np.array(nodes.get_offsets())
    ways = np.array([east - west, north - east])
    np.testing.assert_allclose(np.column_stack([arrows.U, arrows.V]), ways / np.linalg.norm(ways, axis=1)[:, None])


def test_the_command_reads_a_file_as_push_sum_does(graph):
    facts = json.loads(command(graph("a,b\nb,c\nc,a\n").topology, "--directed", "--json"))
    assert (facts["degree"], facts["lambda"], facts["kappa"]) == (1, pytest.approx(0.5), None)
