"""Settles the keys that are left at `auto`, from the data, the first weights and the method."""

from fedflower.base.errors import InputError
from fedflower.base.plugins import is_plugin
from fedflower.base.text import counted
from fedflower.config import DEVICE_DATA, Config, parse_ranges
from fedflower.config.automatic import fine_tunes, rate_with_batchnorm
from fedflower.data.loading import plain_dataset
from fedflower.data.own_partition import own_partition
from fedflower.data.owners import with_partition
from fedflower.models.provenance import has_batchnorm, provenance_of, seen_size
from fedflower.strategies import Parts

_LEAST_IMAGES_PER_CLIENT = 10


def settle(config: Config) -> Config:
    """The config with a value for each `auto` that the run reads. Settling it again changes nothing."""
    if config.is_ridge:
        config = config.replace(num_server_rounds=1, train_only=config.changes().get("train-only", "head"))
    if config.dataset != DEVICE_DATA and (config.is_auto("partition") or config.is_auto("num-clients")):
        reading = with_partition(as_the_model_sees(config))
        config = config.replace(partition=reading.partition, num_clients=_clients(reading))
    if config.is_auto("normalization") and provenance_of(config):
        config = config.replace(normalization="model")
    if config.is_auto("optimizer") and config.optimizer != "sgd" and _is_refused(config):
        config = config.replace(optimizer="sgd")
    if config.is_auto("learning-rate") and fine_tunes(config) and has_batchnorm(config):
        config = config.replace(optimizer=config.optimizer, learning_rate=rate_with_batchnorm(config))
    return config.pinned()


def as_the_model_sees(config: Config) -> Config:
    """The config with the side that the model sees as `input-size`, at which photos are then cached."""
    return config.replace(input_size=seen_size(config))


def leaving_an_image(config: Config) -> Config:
    """Settled for twin runs, which need an image that no client holds. Equal shares of all may leave none."""
    settled = settle(config)
    if config.samples_per_client or not config.dirichlet_disjoint or settled.partition not in ("dirichlet", "iid"):
        return settled
    size, spare = divmod(len(plain_dataset(as_the_model_sees(settled)).train), settled.num_clients)
    return settled if spare or size < 2 else settled.replace(samples_per_client=size - 1)


def describe_round(config: Config, active: int) -> list[str]:
    traits, clients = config.traits, config.num_clients
    if traits.is_baseline:
        return []
    is_drawn = config.dp_level == "client" and active < clients
    who = f"{'On average, ' * is_drawn}{active:,} of {clients:,}" if active < clients else f"All {clients:,}"
    sentence = f"{who} clients train in each round" if clients > 1 else "The only client trains in each round"
    if config.is_ridge:
        return [f"The head is fitted in closed form, from the sums of {counted(clients, 'client')}."]
    if traits.uses_graph and config.aggregator == "mean":
        sentence += ", and the graph weights their models"
    elif "weighting" not in config.unread_keys() and config.weighting == "examples":
        sentence += ", weighted by their numbers of images"
    elif traits.is_centralized and ":" not in config.strategy + config.aggregator:
        sentence += ", weighted equally"
    return [f"{sentence}."]


def describe_training(config: Config, input_size: int, image_size: int) -> str:
    cached = f" (cached at {image_size})" if image_size != input_size else ""
    is_hidden = config.normalization == "dataset" and (config.dp_level != "none" or config.dataset == DEVICE_DATA)
    scaling = "half" if is_hidden else config.normalization
    seen = f"The model sees {input_size} pixels{cached} with normalization = {scaling}"
    steps = f", and learns with {config.optimizer} at learning-rate = {config.learning_rate:g}"
    return f"{seen}{'' if config.is_ridge else steps}."


def _clients(config: Config) -> int:
    if not config.is_auto("num-clients"):
        return config.num_clients
    dataset = plain_dataset(config)
    if config.partition == "natural":
        return len(dataset.owner_names) or config.num_clients
    if config.has_own_partition and not is_plugin(config.partition):
        return len(own_partition(config, dataset))
    filled = len(dataset.train) // (config.samples_per_client or _LEAST_IMAGES_PER_CLIENT)
    if config.samples_per_client and not config.dirichlet_disjoint:
        filled = config.num_clients
    named = max([0, *parse_ranges("faulty-clients", config.faulty_clients), *config.left_out]) + 1
    return min(config.num_clients, max(filled, min(2, len(dataset.train)), config.clients_per_round, named))


def _is_refused(config: Config) -> bool:
    """Some methods, such as SCAFFOLD, hold for plain SGD only."""
    try:
        Parts(config).check()
    except InputError:
        return True
    return False
