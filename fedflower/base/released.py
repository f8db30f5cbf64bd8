"""Import paths and names of earlier releases. They lead to where the code is now."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Each old module, and the one that now does its job. Both paths give the same module.
MOVED = {
    "analysis.output": "report.files",
    "announcements": "protocol.events",
    "config_files": "config.files",
    "data.drawing": "report.split_drawing",
    "errors": "base.errors",
    "graphs": "experiment.graphs",
    "inputs": "experiment.inputs",
    "job": "protocol.messages",
    "machine": "base.machine",
    "planning": "experiment.planning",
    "plugins": "base.plugins",
    "seeds": "base.seeds",
    "server.beginning": "server.run_folder",
    "server.entry": "server.run",
    "server.narration": "server.summaries",
    "server.recorder": "server.observers.recorder",
    "server.strategy": "experiment.preparation",
    "text": "base.text",
    "training.worker": "experiment.worker",
}
# By today's module: the names that it, or a module that it replaces, once had, and where each is now.
RENAMED = {
    "data.arrow": {"read_parquet": "data.parquet:read_parquet", "source_of_tables": "data.released:source_of_tables"},
    "data.cache": {"Contents": "data.cache:EntryFacts"},
    "data.folders": {"read_folders": "data.released:read_folders"},
    "data.label_table": {"MAX_TABLE_BYTES": "data.table_header:MAX_TABLE_BYTES", "Row": "base.tables:Row"},
    "data.names": {name: f"data.released:{name}" for name in ("choose_column", "client_column")},
    "data.source": {name: f"data.released:{name}" for name in ("source_of_files", "testing_split")},
    "experiment": {"Experiment": "experiment.preparation:Experiment"},
    "experiment.graphs": {"draw_topology": "report.graph_drawing:draw_topology"},
    "experiment.worker": {"Outcome": "experiment.worker:Trained"},
    "fleet.spec": {"Fleet": "fleet.spec:FleetSpec"},
    "launch.preflight": {"rehearse": "launch.preflight:check_run"},
    "launch.progress": {"Outcome": "launch.progress:RunOutcome"},
    "protocol.messages": {"Census": "protocol.nodes:NodeQuery", "NodeReport": "protocol.nodes:NodeReport"},
    "report.curves": {"Cost": "report.curves:XAxis"},
    "report.facets": {"Line": "report.facets:Series"},
    "report.files": {"label_axis": "report.heat_maps:label_axis"},
    "report.verdict": {"Outcome": "report.verdict:Winner"},
    "server.run": {"carry_out": "server.run:run_on_grid"},
    "server.summaries": {"verdict": "server.summaries:explain_stop"},
    "strategies.gossip": {"Graph": "strategies.graph:Graph"},
    "studies.cost": {"Cost": "studies.cost:StudyCost"},
}
_PACKAGE = "fedflower."


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        inner = name.removeprefix(_PACKAGE) if name.startswith(_PACKAGE) else ""
        if inner in MOVED:
            return ModuleSpec(name, _Alias())
        if inner in RENAMED and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
            return spec
        return None


class _Alias(Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_PACKAGE + MOVED[module.__name__.removeprefix(_PACKAGE)])


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        def old_name(name: str) -> Any:
            if (place := RENAMED[module.__name__.removeprefix(_PACKAGE)].get(name)) is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return getattr(import_module(_PACKAGE + place.partition(":")[0]), place.partition(":")[2])

        vars(module)["__getattr__"] = old_name
        super().exec_module(module)


def serve_released_paths() -> None:
    sys.meta_path.insert(0, _Finder())
