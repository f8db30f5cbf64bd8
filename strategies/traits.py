"""What a strategy declares of itself, so that no other code needs to know its name."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .fleet import Fleet
from .part import Structure

if TYPE_CHECKING:
    from .graph import Graph


@dataclass(frozen=True)
class Traits:
    """A run folder stores these, so that a report runs none of the user's code. RoundStrategy explains each."""

    label: str
    uses_graph: bool = False
    samples_clients: bool = False
    sequential: bool = False
    personalises: bool = False
    config_keys: tuple[str, ...] | None = ()
    """It is None where any of the keys that strategies own may be read."""
    directed: bool = False
    isolated: bool = False
    pools_data: bool = False
    has_own_rule: bool = False
    """The strategy brings a local rule."""

    def reads(self, key: Any) -> bool:
        return key.owner == "strategy" if self.config_keys is None else key.name in self.config_keys

    @property
    def is_baseline(self) -> bool:
        """It does not federate, so no model travels."""
        return self.isolated or self.pools_data

    @property
    def is_centralized(self) -> bool:
        """A server samples clients, and keeps one model for all."""
        return self.samples_clients and not (self.uses_graph or self.personalises)


@dataclass(frozen=True)
class Setup:
    """What a strategy needs to build itself, beside the config."""

    fleet: Fleet
    topology: "Graph | None"
    structure: Structure
