"""The roster that the fleet's commands keep, and hidden runs on real SuperNodes."""

import json
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedflower.base.errors import InputError, ProtocolError
from fedflower.blind.keyring import trusted_roster
from fedflower.fleet import changes
from fedflower.fleet.stored import StoredFleet
from fedflower.runs.reader import load_run
from tests.support import in_process
from tests.support.keyed_devices import ON_DEVICES, keyed_devices
from tests.support.live_fleet import LiveFleet, kill_tree
from tests.support.plugins import faulty
from tests.support.real_flower import FEDFLOWER, SMALL, as_options, fedflower, wait_for

THREE = {name: {0: 8, 1: 8} for name in ("north", "south", "east")}


def test_add_and_renew_keep_the_roster_current_and_a_device_takes_no_older_one(tmp_path, monkeypatch):
    north = keyed_devices(tmp_path, monkeypatch, THREE)[0]
    file, fleet = tmp_path / "fleet" / "server" / "roster.json", tmp_path / "fleet"

    def trusted(text):
        return sorted(trusted_roster(text, tmp_path / "state", fleet / north["authority"]).devices)

    first = file.read_text()
    assert trusted(first) == sorted(THREE)
    (fleet / "ca" / "ca.key").rename(offline := tmp_path / "ca.key")
    assert "The roster is as before" in fedflower("fleet", "add", fleet, "west").stdout and file.read_text() == first
    changes.renew(StoredFleet(fleet), offline)
    assert trusted(file.read_text()) == sorted([*THREE, "west"])
    assert fedflower("fleet", "add", fleet, "centre", "--ca-key", offline).returncode == 0
    assert trusted(file.read_text()) == sorted([*THREE, "west", "centre"])
    with pytest.raises(ProtocolError, match="older than one that this device has seen"):
        trusted(first)


def test_a_device_that_the_roster_lacks_does_not_open_the_run_to_the_server(tmp_path, monkeypatch):
    strangers, devices = (keyed_devices(tmp_path / name, monkeypatch, THREE) for name in ("other", "own"))
    with pytest.raises(InputError, match="The server's roster lacks east"):
        in_process.run(tmp_path / "run", ON_DEVICES | {"num-clients": 3}, devices=[*devices[:2], strangers[2]])


@pytest.mark.slow
def test_four_supernodes_train_in_both_modes_with_one_killed_mid_round(tmp_path):
    options = {"approved": [faulty()["local-rule"]], "policy": {"blind-server": True}}
    with LiveFleet(tmp_path / "fleet", 4, **options) as fleet:
        refused = fedflower("run", "--superlink", "fleet", *as_options(SMALL | {"aggregator": "median"}), env=fleet.env)
        assert refused.returncode and "demands a server that cannot read" in refused.stderr
        for name, method in {"fedavg": {}, "gossip": {"strategy": "gossip", "topology": "ring"}}.items():
            settings, marker = SMALL | method | {"num-server-rounds": 2}, tmp_path / f"{name}-now"
            asked = settings | faulty(faults={"2/3": "pause"}, marker=marker) | {"round-timeout": 90}
            command = [*FEDFLOWER, "run", "--superlink", "fleet", "--out", tmp_path / name, *as_options(asked)]
            process = subprocess.Popen(command, env=fleet.env)
            try:
                wait_for(lambda: marker.exists() or process.poll() is not None)  # noqa: B023
                fleet.kill_device(3, sign_out=True)
                assert process.wait(300) == 0
            finally:
                kill_tree(process)
            run = load_run(tmp_path / name)
            assert run.info["blind"] and [line["clients"] for line in run.metrics] == [[0, 1, 2, 3], [0, 1, 2]]
            expected = in_process.run(tmp_path / f"open-{name}", settings | faulty(faults={"2/3": "nan"}))
            ours, theirs = (load_file(each.path / "model.safetensors") for each in (run, expected))
            for key, array in theirs.items():
                np.testing.assert_allclose(ours[key], array, atol=1e-5)
            if name == "fedavg":
                fleet.start_device(3)
        lines = map(json.loads, (fleet.device_state_dir(0) / "site-log.jsonl").read_text().splitlines())
        sent = {name for line in lines for record in line.get("arrays", {}).values() for name in record["shapes"]}
    assert {"masked/weights", "ciphertext"} <= sent and "weights" not in sent
