"""Who takes part, and what happens when clients fail."""

from collections import Counter
from typing import Any, Literal

from pydantic import model_validator

from fedflower.config.keys.declaration import AUTO, Keys, Role, When, key


class FaultKeys(Keys):
    owner = "faults"

    devices: str = key(
        "", "The devices that take part, by name, as clients 0, 1, ...; their count is `num-clients`",
        is_list=True, stays_on_server=True, changes_step_cost=False,
    )  # fmt: skip
    blind_server: Literal["auto", "on", "off"] = key(
        "auto", "Hide each client's update from the server; `auto` where devices have keys and the method allows it",
        changes_step_cost=False,
    )  # fmt: skip
    dropout_rate: float = key(
        0.0, "Seeded chance that a client misses a round", ge=0, lt=1,
        read=When("the images are not pooled", lambda _, traits: not traits.pools_data),
    )  # fmt: skip
    left_out_clients: str = key(
        "", "Clients whose images are only scored, and never trained on, such as `0-2,7`",
        is_list=True, changes_step_cost=False,
    )  # fmt: skip
    faulty_clients: str = key(
        "", "Clients that simulate a `fault`, such as `0-2,7`", is_list=True, changes_step_cost=False
    )
    fault: Literal["wrong-labels", "sign-flip", "noise"] = key(
        "wrong-labels", "What those clients do wrong", names_itself=True, changes_step_cost=False,
        read=When("`faulty-clients` names any", lambda config, _: bool(config.faulty_clients)),
    )  # fmt: skip
    fault_scale: float = key(
        1.0, "Factor on a flipped update, or on the noise", gt=0, le=1e6, changes_step_cost=False,
        read=When("updates are spoilt", lambda config, _: config.faulty_clients and config.fault != "wrong-labels"),
    )  # fmt: skip
    quorum: float = key(
        0.5, "Share of the clients asked that must answer, or the run stops", Role.OPERATION, ge=0, le=1
    )
    round_timeout: float = key(
        0.0, "Seconds until a round (or `cyclic` hop) closes; 0 is no limit", Role.OPERATION, ge=0, le=1e7
    )
    client_timeout: float = key(3600.0, "Seconds that one client may work on one round", Role.OPERATION, gt=0, le=1e7)
    join_timeout: float = key(300.0, "Seconds to wait for devices at the start", Role.OPERATION, gt=0, le=1e7)

    @property
    def device_names(self) -> list[str]:
        return _names_in(self.devices)

    @model_validator(mode="before")
    @classmethod
    def _count_the_devices(cls, values: Any) -> Any:
        text = values.get("devices") if isinstance(values, dict) else None
        if not text or not isinstance(text, str):
            return values
        if not (names := _names_in(text)):
            raise ValueError(f"devices = {text!r} names no device. Write names with commas between them.")
        if twice := [name for name, count in Counter(map(str.casefold, names)).items() if count > 1]:
            raise ValueError(f"devices names {twice[0]!r} twice.")
        # The presets name the usual count, and serve named devices too.
        default = cls.model_fields["num_clients"].default
        if (chosen := values.get("num-clients", default)) not in (AUTO, default, len(names)):
            raise ValueError(f"num-clients = {chosen}, but devices names {len(names)}. Set num-clients = {len(names)}.")
        return {**values, "devices": ",".join(names), "num-clients": len(names)}


def _names_in(text: str) -> list[str]:
    return text.replace(",", " ").split()
