"""What a killed command leaves behind."""

import subprocess
import sys

from tests.support.real_flower import alive, family, wait_for

# It writes all the time, so that it meets the closed pipe before the supervisor can end it.
RUNTIME = """
import os
with open("error.txt", "wb", buffering=0) as error:
    try:
        while True:
            os.write(1, b"a round\\n" * 10_000)
    except OSError:
        error.write(b"broken pipe")
"""

COMMAND = f"""
import os, sys
from pathlib import Path
from fedflower.launch.simulation import supervised

with supervised([sys.executable, "-c", {RUNTIME!r}], Path("scratch"), dict(os.environ)) as output:
    print(output.readline(), end="", flush=True)
    sys.stdin.read()
"""


def test_the_runtime_of_a_killed_command_ends_without_an_error_to_record(tmp_path):
    (tmp_path / "scratch").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", COMMAND], cwd=tmp_path, text=True, **pipes) as command:
        assert command.stdout.readline() == "a round\n"
        started = family(command)
        command.kill()
    assert len(started) == 3
    wait_for(lambda: not alive(started), 30)
    assert (tmp_path / "error.txt").read_text() == ""
    assert not (tmp_path / "scratch").exists()
