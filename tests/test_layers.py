"""Imports point one way only, as docs/architecture.md says."""

import ast

import pytest

from tests.conftest import ROOT

LAYERS = [
    {"errors", "seeds", "text", "machine", "announcements", "topologies", "strategies", "configs"},
    {"config", "plugins"},
    {"config_files", "graphs", "theory", "job", "runs", "data", "fleet"},
    {"models", "inputs"},
    {"training", "rules", "report"},
    {"experiment", "analysis"},
    {"planning", "client"},
    {"server"},
    {"server_app", "client_app", "launch"},
    {"studies", "api"},
    {"cli", "__init__", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_module_imports_a_later_layer():
    upward = []
    for file in (ROOT / "fedflower").rglob("*.py"):
        own = file.relative_to(ROOT / "fedflower").parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imported(file) if name.startswith("fedflower.")}
        upward += [(str(file), name) for name in used if LEVEL[name] > LEVEL[own]]
    assert upward == []


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("topologies", {"torch", "flwr", "fedflower", "strategies"}),
        ("strategies", {"torch", "fedflower", "topologies"}),
        ("fedflower", {"strategies", "topologies", "configs"}),
    ],
)
def test_forbidden_imports(folder, forbidden):
    used = {name.split(".")[0] for file in (ROOT / folder).rglob("*.py") for name in imported(file)}
    assert not used & (forbidden | {"pickle"})
