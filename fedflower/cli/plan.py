"""`fedflower plan`."""

from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING

from fedflower.cli.options import ConfigArgument, SetOption

if TYPE_CHECKING:
    from fedflower.experiment.preparation import Experiment

_TIMED_ROUNDS = 200


def plan(config: ConfigArgument = None, settings: SetOption = None) -> None:
    """Estimate a run's memory, disk, traffic and time on this machine, from a short trial.

    With links it adds the time on your fleet, and with dp-level the noise.

    \b
    Example:
      fedflower plan cifar10-gossip --set num-clients=500
    """
    from pathlib import Path

    from fedflower.config.files import load_config
    from fedflower.launch.preflight import local_inputs

    inputs = local_inputs(load_config(config, settings))

    from fedflower.base.machine import available_memory, in_bytes, in_time
    from fedflower.base.text import counted
    from fedflower.data import describe_split
    from fedflower.experiment import planning
    from fedflower.experiment.preparation import Experiment
    from fedflower.strategies.arrays import model_bytes

    loaded = inputs.config
    experiment = Experiment.prepare(inputs, inputs.classes)
    folder, rounds = Path(loaded.output_dir or "runs").expanduser().resolve(), loaded.num_server_rounds
    placement, traffic = planning.place(experiment), experiment.cost.traffic_bytes
    seconds = planning.Speed.trial(experiment).run_seconds(experiment, placement)
    per_client = 2 * experiment.cost.models_received * experiment.model_bytes
    rows = {
        "Model": f"{loaded.model}, {in_bytes(experiment.model_bytes)} on the wire"
        + f", and {in_bytes(model_bytes(experiment.frozen))} of frozen weights once" * bool(experiment.frozen),
        "Workers": f"{placement.workers}" + (f", on {placement.gpus} GPUs" if placement.gpus else ", on the CPU"),
        "Memory": f"about {in_bytes(placement.memory_bytes)}, of {in_bytes(available_memory())} available",
        "Disk": f"up to {in_bytes(planning.disk_bytes(experiment))}, of {in_bytes(planning.free_disk(folder))} free",
        "Traffic": f"{in_bytes(traffic)} a round ({in_bytes(per_client)} per client), "
        f"{in_bytes(traffic * rounds)} in all" + (", before compression" if experiment.is_compressed else ""),
        "Time": f"about {in_time(seconds / rounds)} a round, {in_time(seconds)} for {counted(rounds, 'round')}",
    }
    if experiment.sums_bytes:
        sums = f"{in_bytes(experiment.sums_bytes)} of sums from each client, and as much back, once"
        rows["Traffic"] = sums if loaded.is_ridge else f"{rows['Traffic']}; {sums}"
    rows |= _on_the_links(experiment) | _privacy(experiment)
    print("\n".join(f"{name:<9}{text}" for name, text in rows.items()))
    print(f"Partition {loaded.partition}: {describe_split(inputs.rows)}.", *experiment.choices, sep="\n")
    for note in (*experiment.notes, *(links.notes if (links := inputs.links()) else ())):
        print(f"Note: {note}")
    planning.check_disk(experiment, folder)


def _on_the_links(experiment: "Experiment") -> dict[str, str]:
    from fedflower.base.machine import in_time
    from fedflower.clock.rounds import bottleneck_of
    from fedflower.experiment.forecast import Forecast

    config = experiment.config
    if not config.links or config.traits.pools_data:
        return {}
    lines = list(islice(Forecast(experiment).timed_rounds(), _TIMED_ROUNDS))
    times, names = [line["simulated_seconds"] for line in lines], experiment.inputs.site_names
    # Gossip's first round sends less than the others.
    seconds = sum(times) + (config.num_server_rounds - len(times)) * fmean(times[1:] or times)
    cause = bottleneck_of(
        [(line, names[line["slowest_client"]]) for line in lines if line["slowest_client"] is not None], config.traits
    )[1]
    each = in_time(seconds / config.num_server_rounds)
    return {
        "Fleet": f"about {each} a round on your links, {in_time(seconds)} in all"
        + f"; the bottleneck is {cause}" * bool(cause)
    }


def _privacy(experiment: "Experiment") -> dict[str, str]:
    from fedflower.experiment.private_rounds import PrivateRounds
    from fedflower.privacy.wording import rounded_up
    from fedflower.strategies import Fleet

    config, rows = experiment.config, experiment.inputs.training_rows
    if config.dp_level == "none":
        return {}
    strategy = experiment.build_strategy(Fleet(config.num_clients, seed=config.seed))
    spent = PrivateRounds(config, strategy, lambda client: len(rows[client])).calibrate()
    text = (
        f"epsilon {rounded_up(spent['epsilon'])} at delta {config.dp_delta:g} for each {config.dp_level}: noise "
        f"multiplier {spent['noise_multiplier']:.3f}, sampling rate {spent['sampling_rate']:.3g}, {spent['steps']:,} "
        f"steps" + (", at the client that spends most" if "client" in spent else "")
    )
    if "count_epsilon" in spent:
        text += f"; {spent['count_epsilon']:.3g} of it pays for a noised count, which the real figures will follow"
    return {"Privacy": text}
