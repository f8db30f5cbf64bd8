"""Check every run of a study before any starts, and add up what they will need."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from fedflower.base.errors import InputError
from fedflower.base.machine import in_bytes, in_time
from fedflower.base.text import counted
from fedflower.config import Config, keys_where
from fedflower.experiment import planning
from fedflower.experiment.preparation import Experiment
from fedflower.launch.preflight import local_inputs

# Runs that differ only in these share one model, and one trial of its speed.
_SAME_MODEL = keys_where(lambda key: not key.changes_step_cost)
_SECONDS_BETWEEN_RUNS, _SECONDS_TO_START, _SECONDS_TO_REPORT = 0.5, 8, 5


@dataclass(frozen=True)
class StudyCost:
    seconds: float
    disk_bytes: float
    placement: planning.Placement
    refusals: dict[str, str]

    def describe(self) -> str:
        return (
            f"about {in_time(self.seconds)} on {counted(self.placement.workers, 'worker')}, "
            f"{in_bytes(self.placement.memory_bytes)} of memory and up to {in_bytes(self.disk_bytes)} of disk"
        )

    def check_disk(self, folder: Path) -> None:
        if self.disk_bytes > (free := planning.free_disk(folder)):
            raise InputError(
                f"The runs need about {in_bytes(self.disk_bytes)} of disk, and {folder} has {in_bytes(free)} free. "
                "Use a larger disk, or set keep-checkpoint = false."
            )


def estimate(
    runs: Mapping[str, Config], rounds_done: Mapping[str, int], starts: int = 1, any_must_run: bool = True
) -> StudyCost:
    """A run that is refused is listed, and the others go ahead. If all are, `any_must_run` raises the first."""
    alike: dict[str, list[str]] = {}
    for name, config in runs.items():
        alike.setdefault(repr([v for key, v in config.to_dict().items() if key not in _SAME_MODEL]), []).append(name)
    seconds = float(starts * _SECONDS_TO_START + _SECONDS_TO_REPORT)
    lasting, passing, placements, refusals = 0.0, 0.0, [], {}
    for names in alike.values():
        experiment, speed = None, None
        for name in names:
            try:
                inputs = local_inputs(runs[name])
                experiment = (
                    replace(experiment, inputs=inputs) if experiment else Experiment.prepare(inputs, inputs.classes)
                )
                placement = planning.place(experiment)
                speed = speed or planning.Speed.trial(experiment)
            except InputError as error:
                refusals[name] = str(error)
                continue
            placements.append(placement)
            share_left = 1 - rounds_done.get(name, 0) / inputs.config.num_server_rounds
            seconds += _SECONDS_BETWEEN_RUNS + share_left * speed.run_seconds(experiment, placement)
            lasting += (left := _left_on_disk(experiment))
            passing = max(passing, planning.disk_bytes(experiment) - left)
    if not placements and any_must_run:
        raise InputError(next(iter(refusals.values())))
    return StudyCost(seconds, lasting + passing, _common(placements or [planning.Placement(0, 0, 0, 0)]), refusals)


def _left_on_disk(experiment: Experiment) -> int:
    return planning.disk_bytes(experiment, generations=int(experiment.config.keep_checkpoint))


def _common(placements: list[planning.Placement]) -> planning.Placement:
    """One set of workers serves all runs: as many as any can use, and no more than each can bear."""
    widest = max(placements, key=lambda placement: (placement.workers, placement.memory_bytes))
    return replace(widest, workers=min(widest.workers, *(placement.most_workers for placement in placements)))
