"""Which runs can be hidden from their server."""

from fedflower.base.errors import InputError
from fedflower.blind.summing import FEWEST_SITES
from fedflower.config import Config
from fedflower.strategies import FedAvg, Gossip, Scaffold
from fedflower.strategies.aggregators import Mean
from fedflower.strategies.codecs import NoCompression
from fedflower.strategies.ridge import Ridge

MOST_SITES = 500
"""Every pair of a sum's sites has a key, so the work grows with the square of their number."""
_HIDDEN = (FedAvg.name, Scaffold.name, Ridge.name, Gossip.name)


def obstacle(config: Config) -> str:
    """Why the server must see each client's update. It is empty where it need not."""
    if config.strategy not in _HIDDEN:
        return f"strategy = {config.strategy} needs each client's model, and only {', '.join(_HIDDEN)} do not"
    if config.compression != NoCompression.name:
        return f"the server decodes each client's update under compression = {config.compression}"
    if config.aggregator != Mean.name and not config.traits.uses_graph:
        return f"aggregator = {config.aggregator} compares the clients' models"
    if config.dp_level == "client":
        return "the server clips each client's update under dp-level = client"
    if config.kept_rounds and config.kept_clients:
        return "keep-rounds stores the models of keep-clients"
    sites = config.num_clients - len(config.left_out)
    sites = min(sites, int(config.deciding_settings().get("clients-per-round", sites)))
    if not FEWEST_SITES <= sites <= MOST_SITES:
        return f"a masked sum takes from {FEWEST_SITES} to {MOST_SITES} sites, and a round has {sites:,}"
    return ""


def check_blind(config: Config) -> None:
    if config.blind_server == "on" and (cause := obstacle(config)):
        raise InputError(f"blind-server = on cannot hide this run: {cause}.")
