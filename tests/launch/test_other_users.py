"""What another user of the machine can do with a study that is under way."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import other_user
from tests.support.real_flower import FEDFLOWER, SMALL, alive, as_options, environment, family, wait_for


def answers(ports, token=""):
    command = [sys.executable, "-P", other_user.__file__, *map(str, ports)]
    return json.loads(subprocess.run(command, input=token, stdout=subprocess.PIPE, text=True, check=True).stdout)


def can_read(path):
    nobody = {"user": other_user.NOBODY, "group": other_user.NOBODY, "extra_groups": []}
    return subprocess.call(["test", "-r", path], **nobody) == 0


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")
def test_no_port_and_no_file_of_a_simulation_is_open_to_another_user(tmp_path):
    options = as_options(SMALL | {"num-server-rounds": 100_000})
    command = [*FEDFLOWER, "compare", "--topologies", "ring", "--seeds", "1", "--out", tmp_path, *options]
    with subprocess.Popen(command, env=environment(RAY_AUTH_MODE="disabled"), umask=0o022) as study:
        try:
            wait_for(lambda: study.poll() or any(file.stat().st_size for file in tmp_path.rglob("metrics.jsonl")))
            started = alive(family(study))
            sockets = [each for process in started for each in process.net_connections()]
            addresses = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
            ports = {address.port for address in addresses}
            as_a_stranger = answers(ports)
            assert set(as_a_stranger.values()) == {"refused"}, as_a_stranger
            assert {address.ip.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}

            secrets = started[1].environ()
            token = secrets["RAY_AUTH_TOKEN"]
            assert set(answers(ports, token).values()) == {"served"}  # so it is the token that they lacked
            assert not [process for process in started if token in " ".join(process.cmdline())]
            assert token not in (tmp_path / "flower.log").read_text()
            scratch = Path(secrets["RAY_TMPDIR"])
            assert can_read(scratch.parent)
            assert not any(map(can_read, [scratch, scratch / "request.json", f"/proc/{started[1].pid}/environ"]))
        finally:
            study.terminate()
    wait_for(lambda: not alive(started), 30)
