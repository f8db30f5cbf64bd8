"""Decide whether a stored run can go on, and with which config. Nothing here changes a file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fedflower.base.errors import InputError
from fedflower.base.plugins import source_files, source_hash
from fedflower.config import Config, canonical_key, keys_where
from fedflower.config.keys.data import AS_FIRST_STORED
from fedflower.runs.checkpoint import Checkpoint, damaged
from fedflower.runs.plugin_hashes import changed_plugins, plugin_specs
from fedflower.runs.reader import Run, load_run

_MAY_CHANGE = keys_where(lambda key: key.role.is_operational or key.changes_on_resume)


@dataclass(frozen=True)
class Resumption:
    run: Run
    checkpoint: Checkpoint
    config: Config

    @property
    def is_complete(self) -> bool:
        limits = [(each.num_server_rounds, each.patience, each.dp_epsilon) for each in (self.config, self.run.config)]
        has_ended = self.checkpoint.round == self.config.num_server_rounds or limits[0] == limits[1]
        return self.run.status == "finished" and has_ended

    def check_code(self, hash_of: Callable[[str], str] = source_hash) -> None:
        if missing := {key: spec for key, spec in plugin_specs(self.run.config).items() if not source_files(spec)}:
            settings = " ".join(f"--set {key}={spec}" for key, spec in missing.items())
            raise InputError(
                f"Cannot resume {self.run.path}: the code of {' and '.join(missing.values())} is not found. Start the "
                f"command in its folder. With --superlink, also add {settings}, so that it travels with the app."
            )
        if (changed := changed_plugins(self.run, hash_of)) and not self.config.accept_changed_code:
            raise InputError(
                f"Cannot resume {self.run.path}: the code of {' and '.join(changed)} has changed since its last round. "
                "Start a new run, or add --set accept-changed-code=true to go on with the new code."
            )

    def check_place(self, simulated: bool) -> None:
        """The clients' data and state are where the run began."""
        if simulated != self.run.info["simulated"]:
            place = "in a simulation" if self.run.info["simulated"] else "on devices, which --superlink NAME reaches"
            raise InputError(f"{self.run.path} began {place}. Resume it there.")


def plan_resumption(settings: Mapping[str, Any]) -> Resumption:
    """`settings` holds `resume`, and only such other keys as the user gave."""
    given = {canonical_key(key): value for key, value in settings.items()}
    run = load_run(str(given["resume"]))
    if run.status == "finished" and not run.config.keep_checkpoint:
        raise InputError(f"{run.path} is finished, and cannot be extended: it ran with keep-checkpoint = false.")
    checkpoint = Checkpoint.read(run.path)
    if given.get("resume-rounds"):
        given["num-server-rounds"] = given["resume-rounds"]
    rounds = given.get("num-server-rounds", run.config.num_server_rounds)
    if isinstance(rounds, int) and rounds < checkpoint.round:
        raise InputError(f"{run.path} has finished {checkpoint.round} rounds, so it cannot end at {rounds}.")
    if rounds == checkpoint.round and rounds != run.config.num_server_rounds and not run.config.evaluates(rounds):
        raise InputError(f"{run.path} cannot end at round {rounds}, which was not evaluated. End it one round later.")
    config = Config.parse({**run.config.to_dict(), **given, "resume": str(run.path), "output-dir": str(run.path)})

    before, now = Config.parse({**AS_FIRST_STORED, **checkpoint.settings}).to_dict(), config.to_dict()
    if changed := [key for key in now if key not in _MAY_CHANGE and now[key] != before[key]]:
        differences = "; ".join(f"{key} was {before[key]!r:.60}, and is now {now[key]!r:.60}" for key in changed)
        raise InputError(
            f"Cannot resume {run.path} with a changed config: {differences}. Undo the change, or start a new run."
        )
    if config.dp_epsilon < run.config.dp_epsilon:
        raise InputError(
            f"{run.path} was calibrated to dp-epsilon = {run.config.dp_epsilon:g}, which cannot be lowered."
        )
    recorded = [line["round"] for line in run.metrics[: checkpoint.round]]
    if recorded != list(range(1, checkpoint.round + 1)):
        raise damaged(f"{run.path / 'metrics.jsonl'} lacks some of the {checkpoint.round} finished rounds")
    return Resumption(run, checkpoint, config)
