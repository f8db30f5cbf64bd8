"""`fedflower plan`."""

from fedflower.cli.options import ConfigArgument, SetOption


def plan(config: ConfigArgument = None, settings: SetOption = None) -> None:
    """Estimate a run's memory, disk, traffic and time on this machine, from a short trial.

    \b
    Example:
      fedflower plan cifar10-gossip --set num-clients=500
    """
    from pathlib import Path

    from fedflower.config.files import load_config
    from fedflower.launch.preflight import local_inputs

    inputs = local_inputs(load_config(config, settings))

    from fedflower.base.machine import available_memory, in_bytes, in_time
    from fedflower.experiment import planning

    loaded = inputs.config
    experiment = planning.on_its_device(inputs)
    folder, rounds = Path(loaded.output_dir or "runs").expanduser().resolve(), loaded.num_server_rounds
    placement, traffic = planning.place(experiment), planning.traffic_bytes(experiment)
    seconds = planning.Speed.trial(experiment).run_seconds(experiment, placement)
    per_client = 2 * planning.models_received(experiment) * experiment.model_bytes
    rows = {
        "Model": f"{loaded.model}, {in_bytes(experiment.model_bytes)} on the wire",
        "Workers": f"{placement.workers}" + (f", on {placement.gpus} GPUs" if placement.gpus else ", on the CPU"),
        "Memory": f"about {in_bytes(placement.memory_bytes)}, of {in_bytes(available_memory())} available",
        "Disk": f"up to {in_bytes(planning.disk_bytes(experiment))}, of {in_bytes(planning.free_disk(folder))} free",
        "Traffic": f"{in_bytes(traffic)} a round ({in_bytes(per_client)} per client), "
        f"{in_bytes(traffic * rounds)} in all" + (", before compression" if experiment.is_compressed else ""),
        "Time": f"about {in_time(seconds / rounds)} a round, {in_time(seconds)} for {rounds} rounds",
    }
    print("\n".join(f"{name:<9}{text}" for name, text in rows.items()))
    for note in experiment.notes:
        print(f"Note: {note}")
    planning.check_disk(experiment, folder)
