"""What the server tells the user before a run, after it, and when it breaks off."""

import errno
import os
from pathlib import Path

from fedflower.base import machine
from fedflower.base.errors import InputError, RunError
from fedflower.base.text import counted, first_few, printable
from fedflower.config import KEYS
from fedflower.config.reference import read_where
from fedflower.config.schema import STEP_KEYS
from fedflower.data import describe_split
from fedflower.experiment.preparation import Experiment
from fedflower.privacy.wording import guarantee, what_the_server_sees
from fedflower.protocol.events import TrainingBegan, emit, note
from fedflower.report.warnings import run_warnings
from fedflower.runs.checkpoint import Checkpoint
from fedflower.runs.reader import Run, in_last_ten_rounds
from fedflower.server.blind.sums import ThresholdError
from fedflower.server.hosted_fleet import HostError
from fedflower.server.roster import Roster
from fedflower.strategies import DROPPED_OUT, QuorumError
from fedflower.strategies.aggregators import AGGREGATORS
from fedflower.training.device import why_no_gpu


def introduce(experiment: Experiment, roster: Roster, checkpoint: Checkpoint) -> None:
    config, inputs, simulation = experiment.config, experiment.inputs, roster.simulation
    mode = config.strategy + (f" on {inputs.topology.name}" if inputs.topology else "")
    hosts = counted(simulation.workers, "worker") if simulation else counted(len(roster.hosts), "device")
    changes = config.changes()
    rule = "".join(f" and {changes[key]}" for key in ("local-rule", "aggregator", "compression") if key in changes)
    notes = [f"Training {config.model} with {mode}{rule}, on {hosts}."]
    if inputs.dataset and not any(roster.fingerprints.values()):
        notes.append(f"Partition {config.partition}: {describe_split(inputs.rows)}.")
    if roster.is_blind or not simulation:
        notes.append(what_the_server_sees(roster.is_blind, config.traits.uses_graph, roster.why_open))
    notes += experiment.choices
    notes += inputs.dataset.notes if inputs.dataset else ()
    notes += experiment.rule.opening_notes(config, experiment.network)
    notes += experiment.notes
    for key in (key for key in config.unread_keys() if key in changes and not checkpoint.round):
        where = "clients take steps" if config.is_ridge and key in STEP_KEYS else read_where(KEYS[key])
        notes.append(f"{key} = {changes[key]!s:.60} has no effect here. It is read only where {where}.")
    if config.device != "cuda" and (cause := why_no_gpu()):
        notes.append(cause)
    if config.dp_level != "none":
        notes.append("Privacy takes its randomness from the operating system, so this run does not repeat.")
        if config.normalization == "dataset":
            notes.append("The images' mean and deviation are not private, so normalization = half takes their place.")
    if config.fast_path and not experiment.network.fast:
        notes.append("The fast path is off, since it would not be exact for this model, or for a part of this method.")
    if simulation and simulation.gpu_ids:
        notes.append(f"The workers share {counted(int(simulation.cluster_gpus), 'GPU')}.")
    elif simulation and simulation.cluster_gpus and config.device != "cpu":
        notes.append(
            "There is a GPU, but Flower gave the clients none. Add: "
            "--federation-config 'client-resources-num-cpus=1 client-resources-num-gpus=0.25'"
        )
    if checkpoint.round:
        notes.append(f"Resuming after round {checkpoint.round}.")
        is_extended = config.num_server_rounds != checkpoint.settings["num-server-rounds"]
        if is_extended and config.lr_schedule == "cosine" and not config.schedule_rounds:
            notes.append("The cosine schedule stretches to the new length, so the learning rate rises again.")
    note("\n".join(notes))
    emit(TrainingBegan(rounds_done=checkpoint.round, rounds=config.num_server_rounds))


def explain_stop(error: BaseException, folder: Path) -> tuple[str, str]:
    """The run's status, and the message."""
    go_on = f"continue with `fedflower resume {folder}`"
    if isinstance(error, QuorumError) and "NaN" in error.commonest_cause:
        return "stopped", f"{error}\nTraining diverged. Try a new run with a lower learning-rate."
    if isinstance(error, ThresholdError):
        return "stopped", str(error)
    if isinstance(error, QuorumError) and error.commonest_cause == DROPPED_OUT:
        return "stopped", f"{error}\nThe same clients would drop out again. Add --set quorum=0, and {go_on}."
    if isinstance(error, QuorumError):
        return "stopped", f"{error}\nMend the cause, or lower `quorum` with --set, and {go_on}."
    if isinstance(error, HostError | MemoryError):
        is_full = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
        cause = "The disk is full" if is_full else "The machine that runs the simulation has failed"
        detail = str(error).rstrip(".") or "out of memory"
        return (
            "failed",
            f"{cause}: {detail}. The last checkpoint is whole. Mend that, and {go_on}.",
        )
    if isinstance(error, InputError | RunError):
        return "failed", str(error)
    if isinstance(error, OSError):
        cause = "The disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "A file operation failed"
        return "failed", f"{cause}: {error}. The last checkpoint is whole. Mend that, and {go_on}."
    if isinstance(error, Exception):
        return "failed", f"{type(error).__name__}: {error}"
    return "stopped", "Stopped on request."


def conclude(run: Run, seconds: float, resumed_after: int = 0) -> list[str]:
    """`seconds` is the time of the rounds after `resumed_after`. The earlier ones have theirs in the metrics."""
    seconds += sum(took for number, took in run.curve("seconds").items() if number <= resumed_after)
    lines = [f"Finished {counted(len(run.metrics), 'round')} in {machine.in_time(seconds)}."]
    if early := run.info.get("ended_early"):
        lines.append(early["reason"])
    labels = {"test_accuracy": "Test accuracy", "personalised_accuracy": "Personalised accuracy"}
    for name, label in ({run.metric: "Balanced accuracy"} | labels).items():
        if run.curve(name):
            lines.append(f"{label} {_final_and_steadier_scores(run, name)}.")
    if (selected := run.accuracy(run.metric).get("selected")) is not None:
        lines.append(
            f"Validation chose round {run.best_round} for best.safetensors, whose test score is {selected:.1%}."
        )
    if seconds_by_round := run.curve("simulated_seconds"):
        lines.append(f"On these links the rounds would take {machine.in_time(sum(seconds_by_round.values()))}.")
    if privacy := run.info.get("privacy"):
        lines.append(guarantee(privacy))
    if failures := sum(len(line["failed_clients"]) for line in run.metrics):
        lines.append(f"Clients missed {failures} turns; metrics.jsonl names each cause.")
    if idle := _rounds_without_a_majority(run):
        lines.append(
            f"In {counted(idle, 'round')} fewer than three clients answered, so aggregator = {run.config.aggregator} "
            "left the model as it was."
        )
    lines += run_warnings(run)
    if run.config.report:
        try:
            from fedflower.report import write_report

            lines.append(f"Report: {write_report([run.path])}")
        except Exception as error:  # the training is done and stored, whatever happens to its pictures
            lines.append(f"The report could not be written ({error}). Try `fedflower report`.")
    return lines


def _rounds_without_a_majority(run: Run) -> int:
    if not run.traits.is_centralized or run.config.aggregator not in AGGREGATORS:
        return 0
    least = AGGREGATORS[run.config.aggregator].from_config(run.config).least_replies
    return sum(len(line["clients"]) < least for line in run.metrics) if least > 1 else 0


def _final_and_steadier_scores(run: Run, name: str) -> str:
    """A single evaluation must not pass for a best or a mean."""
    found, curve = run.accuracy(name), run.comparable_curve(name)
    recent = len(in_last_ten_rounds(curve))
    others = [f"best {found['best']:.1%}"] if len(curve) > 1 else []
    if recent > 1:
        span = "ten rounds" if recent == 10 else f"{recent} evaluations"
        others.append(f"last {span} {found['last10']:.1%}")
    lacking = f", without {first_few(map(printable, sites))}" if (sites := run.unscored(name)) else ""
    return f"{found['final']:.1%}{lacking}" + (f" ({', '.join(others)})" if others else "")
