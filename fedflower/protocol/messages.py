"""What the server and the ClientApp tell each other, beside the strategies' own records."""

from functools import cached_property

from pydantic import BaseModel, ConfigDict

from fedflower.config import KEYS, Config, Role, Scalar
from fedflower.strategies import Layout, Traits

TASK, STATE, HAS_STATE, FROZEN = "task", "state", "has-state", "frozen"
TEST_TALLY, VALIDATION_TALLY = "tally.test.", "tally.validation."
"""These begin the names of the metrics in which a device sends a Tally."""
NOISE, COUNT, TURNS_PAID = "noise-multiplier", "noised-count", "turns-paid"


class Job(BaseModel):
    """All that a node needs to know of a run. It travels in each message, since a device remembers nothing."""

    model_config = ConfigDict(frozen=True)

    settings: dict[str, Scalar]
    run_id: str
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    image_size: int
    input_size: int
    fast_path: bool
    server_has_test: bool
    traits: Traits
    has_own_turn: bool
    layout: Layout
    plugin_hashes: dict[str, str]
    """Of the user's code that runs on the nodes."""
    frozen_checksum: str = ""
    """It is empty unless some weights never train, and so travel apart."""
    count_epsilon: float = 0.0
    """Above 0 where the run hides how many images a client has."""
    fingerprint: str = ""
    """Of the server's data."""
    cache_entry: str = ""
    """In a simulation: where the server has that data."""
    roster: str = ""
    simulated_keys: str = ""
    """A run that is hidden from its server has one of these: the devices' signed roster, or a simulation's key file."""

    @property
    def is_blind(self) -> bool:
        return bool(self.roster or self.simulated_keys)

    @cached_property
    def config(self) -> Config:
        return Config.parse(self.settings)


def settings_for_nodes(config: Config) -> dict[str, Scalar]:
    return {k: v for k, v in config.changes().items() if not (KEYS[k].stays_on_server or KEYS[k].role is Role.LAUNCH)}
