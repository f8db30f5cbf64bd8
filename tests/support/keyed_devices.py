"""Devices in this process that have a fleet's keys, each with digits of its own."""

from fedflower.blind.keyring import ROSTER_VARIABLE
from fedflower.fleet.folder import write_fleet
from fedflower.fleet.spec import FleetSpec, make_devices
from fedflower.strategies import clients_of
from tests.support.recommending import device_configs, write_sites

ON_DEVICES = {"dataset": "devices", "image-size": 8, "local-epochs": 1, "num-server-rounds": 3, "report": False}


def keyed_devices(folder, monkeypatch, sites):
    """Their node configs. `sites` is as for `write_sites`."""
    folder.mkdir(exist_ok=True)
    fleet = write_fleet(FleetSpec("127.0.0.1", make_devices(None, list(sites), None)), folder / "fleet")
    monkeypatch.setenv(ROSTER_VARIABLE, str(fleet / "server" / "roster.json"))
    configs = device_configs(write_sites(folder / "sites", sites), sites)
    for config, name in zip(configs, sites, strict=True):
        own = fleet / "devices" / name
        config |= {"device-key": str(own / "device.key"), "authority": str(own / "ca.crt")}
    return configs


def step_of(message):
    """The round, the client and the question, which is "train" for an open run's training. None for all else."""
    config = message.content["config"]
    question = config.get("question", "train" if message.metadata.message_type == "train" else None)
    return question and (config["server-round"], clients_of(message.content)[0], question)
