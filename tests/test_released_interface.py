"""A program written against a release keeps working: nothing in its stored interface may go or change."""

import json
import runpy
from importlib import import_module

import typer

from fedflower.cli import app
from fedflower.config import Config
from tests.support import ROOT

RELEASED = json.loads((ROOT / "tests" / "fixtures" / "interface-0.1.0.json").read_text())
DESCRIBE = runpy.run_path(str(ROOT / "scripts" / "describe_interface.py"))
# Nothing in these was exported, documented or shown to a local rule, so only their import paths are held.
NEVER_PUBLIC = {
    "client.handlers", "client.node", "launch.progress", "server.recorder", "server.strategy", "data.arrow",
    "data.cache", "data.folders", "data.label_table", "data.names", "data.source", "topologies.edge_lists",
    "topologies.matrix_tables", "topologies.tables",
}  # fmt: skip


def accepts_the_old_calls(old, new):
    def split(parameters):
        end = parameters.index("*") if "*" in parameters else len(parameters)
        return parameters[:end], parameters[end + 1 :]

    def same(before, now):
        return now == before or now.partition("=")[0] == before

    (old_positional, old_named), (new_positional, _) = split(old), split(new)
    added = [p for p in new if not any(same(before, p) for before in old)]
    return (
        len(new_positional) >= len(old_positional)
        and all(map(same, old_positional, new_positional))
        and all(any(same(before, now) for now in new) for before in old_named)
        and all("=" in parameter or parameter.startswith("*") for parameter in added)
    )


def problem(module, name, old):
    owner, _, member = name.partition(".")
    if not hasattr(module, owner):
        return "gone"
    item = getattr(module, owner)
    if member and not hasattr(item, member) and member not in DESCRIBE["members"](item):
        return "gone"
    new = DESCRIBE["parameters"](getattr(item, member, None) if member else item)
    return "" if old is None or (new is not None and accepts_the_old_calls(old, new)) else f"{old} became {new}"


def test_the_comparison_of_signatures():
    assert accepts_the_old_calls(["a", "b=1"], ["a=0", "b=1", "c=2", "*", "d=3"])
    for new in (["b=1", "a"], ["a", "b=2"], ["a"], ["a", "b=1", "*", "c"], ["a", "*", "b=1"]):
        assert not accepts_the_old_calls(["a", "b=1"], new)


def test_every_python_name_is_still_there_with_its_arguments():
    problems = {
        f"{path}:{name}": found
        for path, names in RELEASED["python"].items()
        for module in [import_module(path)]
        if path.removeprefix("fedflower.") not in NEVER_PUBLIC
        for name, old in names.items()
        if (found := problem(module, name, old))
    }
    assert problems == {}


def test_every_export_is_still_exported():
    for path, names in RELEASED["exported"].items():
        assert set(names) <= set(import_module(path).__all__), path


def test_every_command_flag_and_default_is_still_there():
    now = DESCRIBE["commands"](typer.main.get_command(app))
    for command, flags in RELEASED["commands"].items():
        assert flags.items() <= now[command].items(), command


def test_every_key_keeps_its_default():
    assert RELEASED["keys"].items() <= Config().to_dict().items()
