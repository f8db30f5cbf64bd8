"""Write a new run folder, or verify and reopen a stored one."""

import platform
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from safetensors.torch import load, save

import fedflower
from fedflower.base import machine
from fedflower.base.errors import InputError
from fedflower.base.plugins import loaded_hash
from fedflower.config import OPERATIONAL_KEYS
from fedflower.data import label_counts
from fedflower.data.own_partition import labels_hash
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.preparation import Experiment
from fedflower.runs.atomic import write_bytes, write_json
from fedflower.runs.checkpoint import Checkpoint, checkpoint_folder, checksum, damaged
from fedflower.runs.folder import write_config
from fedflower.runs.plugin_hashes import plugin_hashes
from fedflower.runs.reader import FORMAT_VERSION
from fedflower.runs.resuming import Resumption
from fedflower.runs.trained_images import write_trained_images
from fedflower.server.hosted_fleet import client_names
from fedflower.server.roster import Roster
from fedflower.strategies.arrays import model_bytes
from fedflower.training.device import gpu_names

_INITIAL = "initial.safetensors"


def write_new_run(folder: Path, experiment: Experiment, roster: Roster) -> Checkpoint:
    """run.json comes last: a folder that has one can be resumed."""
    inputs, initial = experiment.inputs, save(experiment.initial_state)
    partition, validation = ([rows.tolist() for rows in each] for each in (inputs.rows, inputs.validation))
    links = inputs.links(client_names(experiment, roster))
    write_bytes(checkpoint_folder(folder) / _INITIAL, initial)
    checkpoint = Checkpoint(
        round=0,
        settings={key: value for key, value in experiment.config.to_dict().items() if key not in OPERATIONAL_KEYS},
        initial_checksum=checksum(initial),
        segments_checksum=_segments_checksum(experiment),
        partition_checksum=checksum(partition + validation),
        device_fingerprints=roster.fingerprints,
    )
    checkpoint.commit(folder)
    write_config(folder, experiment.config)
    if inputs.dataset:
        dealt = {"clients": partition} | ({"validation": validation} if validation else {})
        write_json(folder / "partition.json", dealt | {"labels": labels_hash(inputs.dataset)})
        write_json(folder / "labels.json", {"counts": label_counts(inputs.dataset, inputs.rows).tolist()})
        if experiment.config.dp_level == "none":  # a hash tells whoever has a picture that it was there
            write_trained_images(folder, inputs.dataset.train, [*inputs.rows, *inputs.validation])
    write_json(
        folder / "run.json", _description(experiment, roster) | ({"links": links.to_json()} if links else {}), indent=2
    )
    return checkpoint


def reopen(resumption: Resumption, device: str = "cpu") -> Experiment:
    """The stored run's experiment, with its own split and first model. No file is changed."""
    run, checkpoint = resumption.run, resumption.checkpoint
    if checksum((run.partition or []) + run.validation) != checkpoint.partition_checksum:
        raise damaged(f"{run.path / 'partition.json'} differs from what was written")
    rows, validation = (
        [np.array(own, dtype=np.int64) for own in each] for each in (run.partition or [], run.validation)
    )
    inputs = Inputs.load(resumption.config, rows, run.info, validation)
    if (inputs.dataset and inputs.dataset.fingerprint) != (run.info["data"] and run.info["data"]["fingerprint"]):
        raise InputError(
            f"Cannot resume {run.path}: dataset = {inputs.config.dataset!r} is not the data that the run began with. "
            "Restore the data, or start a new run. If the files are unchanged, `fedflower partition` shows how they "
            "are read now, and a key such as --set split-column=none can restore the earlier reading."
        )
    file = checkpoint_folder(run.path) / _INITIAL
    if not file.is_file() or checksum(initial := file.read_bytes()) != checkpoint.initial_checksum:
        raise damaged(f"{file} is missing or differs from what was written")
    experiment = Experiment.prepare(inputs, run.info["classes"], device, (load(initial), run.info))
    if _segments_checksum(experiment) != checkpoint.segments_checksum:
        raise InputError(
            f"Cannot resume {run.path}: model = {inputs.config.model!r} now orders its weights in another way. "
            f"Use the versions in its run.json."
        )
    return experiment


def _segments_checksum(experiment: Experiment) -> str:
    network = experiment.network
    return checksum([(s.name, s.span.start, s.shape, s.channels_last) for s in network.parameters + network.statistics])


def _description(experiment: Experiment, roster: Roster) -> dict[str, Any]:
    dataset, network = experiment.inputs.dataset, experiment.network
    mean, std = experiment.inputs.normalization
    buffers = {segment.name for segment in network.statistics} | set(network.counters)
    libraries = {name: metadata.version(name) for name in ("flwr", "torch", "torchvision", "timm", "numpy")}
    return {
        "format_version": FORMAT_VERSION,
        "status": "running",
        **roster.terms,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"fedflower": fedflower.__version__, "python": platform.python_version(), **libraries},
        "hardware": {
            "cpu": machine.processor_name(),
            "cores": machine.cores(),
            "memory_bytes": psutil.virtual_memory().total,
            "gpus": gpu_names(),
            "workers": roster.simulation.workers if roster.simulation else len(roster.hosts),
        },
        "simulated": roster.simulation is not None,
        "traits": asdict(experiment.config.traits),
        "plugins": plugin_hashes(experiment.config, loaded_hash),
        "classes": experiment.classes,
        "normalization": {"mean": [float(value) for value in mean], "std": [float(value) for value in std]},
        "image_size": experiment.inputs.image_size,
        "pixel_range": dataset.pixel_range if dataset else experiment.config.pixel_range,
        "input_size": network.architecture.input_size,
        "fast_path": network.fast,
        "parameters": sum(value.numel() for key, value in experiment.initial_state.items() if key not in buffers),
        "model_bytes": experiment.model_bytes,
        "frozen_bytes": model_bytes(experiment.frozen),
        "data": dataset
        and {
            "fingerprint": dataset.fingerprint,
            "train_images": len(dataset.train),
            "test_images": len(dataset.test or ()),
        },
    }
