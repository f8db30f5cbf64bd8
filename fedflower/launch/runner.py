"""Runs from start to end, simulated on this machine or on a named SuperLink."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING

from fedflower.base.errors import InputError, RunError
from fedflower.base.patches import uses_own_ray
from fedflower.base.plugins import is_plugin, source_files
from fedflower.config import Config, Scalar
from fedflower.launch.progress import Display, RunOutcome
from fedflower.launch.simulation import Runtime, simulation_runtime
from fedflower.launch.superlink import run_on_superlink
from fedflower.models.names import libraries_for
from fedflower.runs.folder import LOG_FILE, locked, new_folder, set_status
from fedflower.runs.plugin_hashes import plugin_specs
from fedflower.runs.reader import load_run

if TYPE_CHECKING:
    from fedflower.experiment.planning import Placement

Settings = Mapping[str, Scalar]

_NODES_PER_WORKER = 4  # Flower hands on one message per node and tenth of a second


def run_one(
    settings: Config | Settings, nodes: int | None = None, superlink: str | None = None, quiet: bool = False
) -> RunOutcome:
    """A new run, or with the key `resume` a stored one. Raises InputError or RunError unless it finishes."""
    if isinstance(settings, Config) and settings.resume:
        settings = settings.to_dict()
    elif not isinstance(settings, Config) and not settings.get("resume"):
        settings = Config.parse(settings)
    with Display(["run"], quiet) as display:
        if superlink:
            run_remotely(settings, nodes, superlink, display)
        else:
            _run_locally(settings, nodes, display)
    (outcome,) = display.outcomes
    if outcome.errors:
        raise RunError(outcome.error)
    return outcome


def simulate(
    runtime: Runtime,
    queue: Sequence[Settings],
    placement: "Placement",
    threads: int,
    nodes: int | None,
    display: Display,
    log_file: Path,
) -> None:
    """Work through `queue` in one Flower run."""
    queue_file = runtime.scratch / "queue.json"
    queue_file.write_text(json.dumps(queue))
    federation = federation_config(placement, threads, nodes)
    # Unbuffered, so that a full disk leaves nothing to fail when the log is closed.
    with TextIOWrapper(open(log_file, "ab", buffering=0), "utf-8", write_through=True) as log:
        runtime.submit({"queue": str(queue_file)}, federation, display, log)


def federation_config(placement: "Placement", threads: int, nodes: int | None) -> str:
    options: dict[str, float] = {
        "num-supernodes": nodes or _NODES_PER_WORKER * placement.workers,
        "client-resources-num-cpus": threads,
        "client-resources-num-gpus": placement.gpu_share,
    }
    if uses_own_ray():  # an existing cluster has its own size
        options |= {"init-args-num-cpus": placement.workers * threads, "init-args-num-gpus": placement.gpus}
    return " ".join(f"{key}={value}" for key, value in options.items())


def mark_if_abandoned(folder: Path, error: BaseException) -> None:
    """A server that was killed could not say so itself."""
    with suppress(InputError, OSError), locked(folder):
        if (run := load_run(folder)).status == "running":
            is_interrupt = isinstance(error, KeyboardInterrupt)
            set_status(folder, *(("stopped", "Stopped on request.") if is_interrupt else ("failed", str(error))))
            if run.config.tracker != "none":
                from fedflower.server.observers.trackers import mark_abandoned

                mark_abandoned(run, error)


def _run_locally(settings: Config | Settings, nodes: int | None, display: Display) -> None:
    folder = None
    try:
        with simulation_runtime(libraries_for(settings.model) if isinstance(settings, Config) else ()) as runtime:
            from fedflower.launch.preflight import check_run

            experiment = check_run(settings)

            from fedflower.experiment.planning import place

            config, placement = experiment.config, place(experiment)
            del experiment
            folder = Path(config.resume) if config.resume else new_folder(config)
            request = config.to_dict() | {"output-dir": str(folder)} if isinstance(settings, Config) else settings
            simulate(runtime, [request], placement, config.threads, nodes, display, folder / LOG_FILE)
    except (KeyboardInterrupt, RunError) as error:
        if folder and (folder / "run.json").exists():
            mark_if_abandoned(folder, error)
            error.add_note(f"Continue with: fedflower resume {folder}")
        raise


def run_remotely(settings: Config | Settings, nodes: int | None, name: str, display: Display) -> None:
    if isinstance(settings, Config):
        from fedflower.experiment.graphs import topology_of, with_embedded_topology

        config = settings
        # A strategy of the user's may exist on the server alone, which then builds the graph.
        is_known = not is_plugin(config.strategy) or source_files(config.strategy)
        if is_known and config.traits.uses_graph:
            config = with_embedded_topology(config)
            topology_of(config)
        settings = config.to_dict()
    else:
        # Loose plug-ins must travel again. Where the run folder is on another machine, the user names them.
        with suppress(InputError, OSError):
            settings = {**plugin_specs(load_run(str(settings["resume"])).config), **settings}
    run_on_superlink(name, settings, nodes, display)
