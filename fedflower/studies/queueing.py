"""Hand a study's runs to Flower, and follow them."""

from collections.abc import Mapping
from pathlib import Path

from fedflower.base.errors import RunError
from fedflower.config import OPERATIONAL_KEYS, Config, Scalar
from fedflower.experiment.graphs import with_embedded_topology
from fedflower.experiment.planning import Placement
from fedflower.launch.progress import Display
from fedflower.launch.runner import mark_if_abandoned, simulate
from fedflower.launch.simulation import simulation_runtime
from fedflower.models.names import libraries_for
from fedflower.protocol.events import Event, RoundEnded, RunEnded
from fedflower.report.digest import DIVERGED
from fedflower.report.tuning import TUNING_FOLDER

Request = dict[str, Scalar]


class _StudyDisplay(Display):
    """To diverge is a result, and no error. A trial's test score stays unsaid, so that nobody chooses by it."""

    def show(self, event: Event) -> None:
        is_trial = self.names[self._index].startswith(f"{TUNING_FOLDER}/")
        if isinstance(event, RunEnded) and DIVERGED in event.error:
            event = RunEnded(summary=["Diverged."])
        elif isinstance(event, RunEnded) and event.summary:
            chosen = [line for line in event.summary if line.startswith("Validation chose")]
            event = RunEnded(summary=event.summary[:1] + ([] if is_trial else chosen or event.summary[1:]))
        elif isinstance(event, RoundEnded) and is_trial:
            event = RoundEnded(round=event.round, rounds=event.rounds, train_loss=event.train_loss, failed=event.failed)
        super().show(event)


def request_for(config: Config, path: Path, resumes: bool) -> Request:
    config = config.replace(report=False)  # the study draws one for all
    if resumes:  # with the stored config, which may spell the same run in another way
        return {key: value for key, value in config.to_dict().items() if key in OPERATIONAL_KEYS} | {
            "resume": str(path)
        }
    return with_embedded_topology(config).replace(output_dir=str(path)).to_dict()


def run_all(
    requests: Mapping[str, Request], placement: Placement, nodes: int | None, log: Path, quiet: bool
) -> dict[str, str]:
    """Returns why each run that failed did so. Flower starts once, and again after each run that it dies in."""
    queue, failures = dict(requests), dict[str, str]()
    threads = max((int(request["threads"]) for request in queue.values()), default=1)
    while queue:
        models = (str(request["model"]) for request in queue.values() if "model" in request)
        libraries = sorted({library for model in models for library in libraries_for(model)})
        with _StudyDisplay(list(queue), quiet, terse=True) as display:
            try:
                with simulation_runtime(libraries) as runtime:
                    simulate(runtime, list(queue.values()), placement, threads, nodes, display, log)
            except (KeyboardInterrupt, RunError) as error:
                _blame_the_current_run(display, error)
        for name, outcome in zip(display.names, display.outcomes, strict=True):
            if outcome.ended:
                del queue[name]
                failures |= {name: outcome.error} if outcome.errors else {}
    return failures


def _blame_the_current_run(display: Display, error: BaseException) -> None:
    """Raises the error again where it is no run's fault."""
    broken = next((outcome for outcome in display.outcomes if not outcome.ended), None)
    if broken and broken.folder:
        mark_if_abandoned(broken.folder, error)
    if isinstance(error, KeyboardInterrupt) or not broken or not display.outcomes[0].folder:
        error.add_note("The same command goes on from here.")
        raise error
    broken.errors, broken.ended = [str(error)], True
