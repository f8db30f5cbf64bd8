"""Whether a new run is hidden from its server, and what the server then sees."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedflower.base.errors import InputError, ProtocolError
from fedflower.base.text import first_few
from fedflower.blind.identity import Card
from fedflower.blind.keyring import SimulatedFleet, read_roster
from fedflower.blind.methods import obstacle
from fedflower.config import Config
from fedflower.runs.checkpoint import checkpoint_folder
from fedflower.server.roster import Roster

_RENEW = "Run `fedflower fleet renew`, and copy what it says"


def why_open(config: Config, roster: Roster) -> str:
    """It is empty where the run is hidden. It raises where it must be, and cannot."""
    if config.blind_server == "off":
        return "blind-server = off"
    if roster.simulation and config.blind_server == "auto":
        return "this is a simulation"
    cause = obstacle(config) or _lack_of_keys(config, roster)
    if cause and config.blind_server == "on":
        raise InputError(f"blind-server = on cannot hide this run: {cause}.")
    return cause


def cards_of(roster: Roster, run_folder: Path, earlier: Mapping[int, Card]) -> dict[int, Card]:
    """Those of the `earlier` cards and of the present devices' that the signed roster admits."""
    if roster.simulation:
        return {client: each.card for client, each in enumerate(_simulated(roster, run_folder).identities)}
    present = {client: card for client, node in roster.hosts.items() if (card := roster.reports[node].card)}
    signed, admitted = read_roster(roster.peers), {}
    for client, card in {**earlier, **present}.items():
        with suppress(ProtocolError):
            signed.admit(card)
            admitted[client] = card
    return admitted


def keys_for_the_job(roster: Roster, run_folder: Path) -> dict[str, Any]:
    if not roster.simulation:
        if not roster.peers:
            raise InputError(f"The run is hidden from its server, which no longer has the fleet's roster. {_RENEW}.")
        return {"roster": roster.peers}
    _simulated(roster, run_folder)
    return {"simulated_keys": str(_simulated_file(run_folder))}


def _lack_of_keys(config: Config, roster: Roster) -> str:
    if simulation := roster.simulation:
        shares_disk = simulation.shares_disk and config.transport == "auto"
        return "" if shares_disk else "simulated clients keep their secrets on a shared disk, which they lack here"
    reports = {roster.names[client]: roster.reports[node] for client, node in sorted(roster.hosts.items())}
    if keyless := [name for name, report in reports.items() if not report.card]:
        return f"{first_few(keyless)} {'has' if len(keyless) == 1 else 'have'} no keys, which `site serve` makes"
    if not roster.peers:
        return f"the server has no roster of the devices' keys. {_RENEW}"
    known = cards_of(roster, Path(), {})
    if strangers := [roster.names[client] for client in sorted(roster.hosts) if client not in known]:
        # Going on in the open would let a forgotten copy expose every site.
        raise InputError(
            f"The server's roster lacks {first_few(strangers)}. Copy the fleet's server/roster.json to the server, "
            "after `fedflower fleet renew` if that lacks them too. blind-server = off hides nothing."
        )
    return ""


def _simulated(roster: Roster, run_folder: Path) -> SimulatedFleet:
    return SimulatedFleet.kept_in(_simulated_file(run_folder), roster.config.num_clients)


def _simulated_file(run_folder: Path) -> Path:
    return checkpoint_folder(run_folder).resolve() / "simulated-devices" / "keys.json"
