"""Who takes part, and what happens when clients fail."""

from fedflower.config.keys.declaration import Keys, Role, key


class FaultKeys(Keys):
    owner = "faults"

    dropout_rate: float = key(0.0, "Seeded chance that a client misses a round", ge=0, lt=1)
    quorum: float = key(
        0.5, "Share of the clients asked that must answer, or the run stops", Role.OPERATION, ge=0, le=1
    )
    round_timeout: float = key(
        0.0, "Seconds until a round (or `cyclic` hop) closes; 0 is no limit", Role.OPERATION, ge=0, le=1e7
    )
    client_timeout: float = key(3600.0, "Seconds that one client may work on one round", Role.OPERATION, gt=0, le=1e7)
    join_timeout: float = key(300.0, "Seconds to wait for devices at the start", Role.OPERATION, gt=0, le=1e7)
