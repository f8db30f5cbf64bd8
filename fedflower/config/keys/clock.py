"""How long a round would take on a real fleet."""

from fedflower.config.keys.declaration import Keys, Role, When, key


class ClockKeys(Keys):
    owner = "clock"

    links: str = key(
        "", "A table of link speeds, which gives every round its simulated time", Role.RECORD,
        path="server", stays_on_server=True, changes_step_cost=False,
    )  # fmt: skip
    round_overhead: float = key(
        0.0, "Seconds added to each round's simulated time, for Flower's own work", Role.RECORD,
        read=When("`links` is set", lambda config, _: bool(config.links)), ge=0, le=1e6, changes_step_cost=False,
    )  # fmt: skip
