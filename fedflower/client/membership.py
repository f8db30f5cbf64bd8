"""A node's keys, and its place among the peers of a run."""

from pathlib import Path

from flwr.app import UserConfig

from fedflower.base.errors import ProtocolError
from fedflower.blind.identity import Identity, Member
from fedflower.blind.keyring import SimulatedFleet, own_identity, trusted_roster
from fedflower.blind.methods import obstacle
from fedflower.blind.statements import digest, digest_of_arrays
from fedflower.client.causes import is_simulated
from fedflower.client.state import state_folder
from fedflower.protocol.messages import Job
from fedflower.strategies import Model

DEVICE_KEY, AUTHORITY, LEAST_SITES = PEER_KEYS = "device-key", "authority", "least-sites"
"""Keys of the node config, which `site serve` fills in."""
# A resume may change the first four, and spells out the others.
_MAY_CHANGE = ("num-server-rounds", "dataset", "patience", "dp-epsilon", "image-size", "input-size", "pixel-range")
_SHARED = {
    "run_id", "classes", "mean", "std", "image_size", "input_size", "fast_path", "has_own_turn", "layout",
    "count_epsilon",
}  # fmt: skip


def identity_of(node_config: UserConfig) -> Identity | None:
    if is_simulated() or not (node_config.get(DEVICE_KEY) and node_config.get(AUTHORITY)):
        return None
    return own_identity(state_folder(node_config), Path(str(node_config[DEVICE_KEY])))


class Membership:
    def __init__(self, job: Job, node_config: UserConfig, frozen: Model) -> None:
        if cause := obstacle(job.config):
            raise ProtocolError(f"the run cannot be hidden: {cause}")
        if job.traits != job.config.traits:
            raise ProtocolError("the run's strategy is not what the server says of it")
        self._simulated = SimulatedFleet.kept_in(Path(job.simulated_keys)) if is_simulated() else None
        if self._simulated:
            self._roster, self.folder = self._simulated.roster, Path(job.simulated_keys).parent
        elif identity := identity_of(node_config):
            self._identity, self.folder = identity, state_folder(node_config, job.run_id)
            self._roster = trusted_roster(job.roster, state_folder(node_config), Path(str(node_config[AUTHORITY])))
        else:
            raise ProtocolError("it has no keys with which to hide its update")
        settings = job.config.deciding_settings(job.traits).items()
        fixed = {key: value for key, value in settings if key not in _MAY_CHANGE}
        shared = job.model_dump(mode="json", include=_SHARED)
        self._terms = digest("terms", fixed, shared, digest_of_arrays(frozen))
        # The length of a schedule sets the step size. A sealed model must outlast a change of it, and a sum need not.
        schedule = job.config.lr_schedule == "cosine" and (job.config.schedule_rounds or job.config.num_server_rounds)
        self._terms_of_a_sum = digest("terms of a sum", self._terms, schedule)

    def member(self, client: int, in_a_sum: bool = False) -> Member:
        identity = self._simulated.identities[client] if self._simulated else self._identity
        self._roster.admit(identity.card)
        return Member(client, identity, self._roster, self._terms_of_a_sum if in_a_sum else self._terms)

    def journal_folder(self, client: int) -> Path:
        """A device's does not go by the client's number, which is the server's to say."""
        name = str(client) if self._simulated else self._identity.card.device.hex()[:16]
        return self.folder / f"blind-{name}"
