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
from fedflower.config import KEYS
from fedflower.protocol.messages import Job
from fedflower.strategies import Model

DEVICE_KEY, AUTHORITY, LEAST_SITES = PEER_KEYS = "device-key", "authority", "least-sites"
"""Keys of the node config, which `site serve` fills in."""
_MAY_CHANGE = ("num-server-rounds", "image-size", "input-size", "pixel-range")  # a resumed run spells the sizes out


def identity_of(node_config: UserConfig) -> Identity | None:
    if is_simulated() or not (node_config.get(DEVICE_KEY) and node_config.get(AUTHORITY)):
        return None
    return own_identity(state_folder(node_config), Path(str(node_config[DEVICE_KEY])))


class Membership:
    def __init__(self, job: Job, node_config: UserConfig, frozen: Model) -> None:
        if cause := obstacle(job.config):
            raise ProtocolError(f"the run cannot be hidden: {cause}")
        self._simulated = SimulatedFleet.kept_in(Path(job.simulated_keys)) if is_simulated() else None
        if self._simulated:
            self._roster, self.folder = self._simulated.roster, Path(job.simulated_keys).parent
        elif identity := identity_of(node_config):
            self._identity, self.folder = identity, state_folder(node_config, job.run_id)
            self._roster = trusted_roster(job.roster, state_folder(node_config), Path(str(node_config[AUTHORITY])))
        else:
            raise ProtocolError("it has no keys with which to hide its update")
        settings = job.config.deciding_settings(job.traits).items()
        fixed = {key: value for key, value in settings if not (KEYS[key].changes_on_resume or key in _MAY_CHANGE)}
        shape = job.model_dump(mode="json", include={"classes", "mean", "std", "image_size", "input_size", "fast_path"})
        self._terms = digest("terms", job.run_id, fixed, shape, job.has_own_turn, digest_of_arrays(frozen))

    def member(self, client: int) -> Member:
        identity = self._simulated.identities[client] if self._simulated else self._identity
        self._roster.admit(identity.card)
        return Member(client, identity, self._roster, self._terms)

    def journal_folder(self, client: int) -> Path:
        """A device's does not go by the client's number, which is the server's to say."""
        name = str(client) if self._simulated else self._identity.card.device.hex()[:16]
        return self.folder / f"blind-{name}"
