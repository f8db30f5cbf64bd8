"""What the server tells the user before a run, after it, and when it breaks off."""

import errno
from pathlib import Path

from fedflower.base import machine
from fedflower.base.text import counted
from fedflower.data import describe_split
from fedflower.experiment.preparation import Experiment
from fedflower.protocol.events import TrainingBegan, emit, note
from fedflower.runs.checkpoint import Checkpoint
from fedflower.runs.reader import Run
from fedflower.server.roster import Roster
from fedflower.strategies import DROPPED_OUT, QuorumError


def introduce(experiment: Experiment, roster: Roster, checkpoint: Checkpoint) -> None:
    config, inputs, simulation = experiment.config, experiment.inputs, roster.simulation
    mode = f"gossip on {inputs.topology.name}" if inputs.topology else config.strategy
    hosts = counted(simulation.workers, "worker") if simulation else counted(len(roster.hosts), "device")
    rule = "" if config.local_rule == "plain" else f" and {config.local_rule}"
    notes = [f"Training {config.model} with {mode}{rule}, on {hosts}."]
    if inputs.dataset and not any(roster.fingerprints.values()):
        notes.append(f"{describe_split(inputs.rows)}.")
    if inputs.dataset and (skipped := inputs.dataset.skipped):
        notes.append(f"Skipped {len(skipped)} unreadable images: {', '.join(skipped[:10])}")
    notes += inputs.topology.notes if inputs.topology else []
    if not inputs.topology and "topology" in config.changes():
        notes.append(f"topology = {config.topology} has no effect here. For gossip, also set strategy = gossip.")
    if config.fast_path and not experiment.network.fast:
        notes.append("The fast path is off, since it would not be exact for this model or rule.")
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


def verdict(error: BaseException, folder: Path) -> tuple[str, str]:
    go_on = f"continue with `fedflower resume {folder}`"
    if isinstance(error, QuorumError) and "NaN" in error.commonest_cause:
        return "stopped", f"{error}\nTraining diverged. Try a new run with a lower learning-rate."
    if isinstance(error, QuorumError) and error.commonest_cause == DROPPED_OUT:
        return "stopped", f"{error}\nThe same clients would drop out again. Add --set quorum=0, and {go_on}."
    if isinstance(error, QuorumError):
        return "stopped", f"{error}\nMend the cause, or lower `quorum` with --set, and {go_on}."
    if isinstance(error, OSError):
        cause = "The disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "A file operation failed"
        return "failed", f"{cause}: {error}. The last checkpoint is whole. Mend that, and {go_on}."
    if isinstance(error, Exception):
        return "failed", f"{type(error).__name__}: {error}"
    return "stopped", "Stopped on request."


def conclude(run: Run, seconds: float) -> list[str]:
    lines = [f"Finished {len(run.metrics)} rounds in {machine.in_time(seconds)}."]
    for name, label in (("test_accuracy", "Test accuracy"), ("personalised_accuracy", "Personalised accuracy")):
        if found := run.accuracy(name):
            lines.append(
                f"{label} {found['final']:.1%} (best {found['best']:.1%}, last ten rounds {found['last10']:.1%})."
            )
    if failures := sum(len(line["failed_clients"]) for line in run.metrics):
        lines.append(f"Clients missed {failures} turns; metrics.jsonl names each cause.")
    if run.config.report:
        try:
            from fedflower.report import write_report

            lines.append(f"Report: {write_report([run.path])}")
        except Exception as error:  # the training is done and stored, whatever happens to its pictures
            lines.append(f"The report could not be written ({error}). Try `fedflower report`.")
    return lines
