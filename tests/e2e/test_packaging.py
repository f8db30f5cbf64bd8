"""The wheel, and the README's own commands."""

import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest
from flwr.cli.build import build_fab_from_disk

from fedflower.launch.staging import stage_app
from fedflower.runs.reader import load_run
from tests.support import ROOT
from tests.support.images import write_images
from tests.support.real_flower import environment, fedflower

pytestmark = pytest.mark.slow


def test_the_wheel_holds_one_package_that_does_the_main_job(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"fedflower"}
        archive.extractall(tmp_path / "site")

    # The wheel's files come before the checkout's, and the dependencies are those already installed.
    outside = environment(PYTHONPATH=tmp_path / "site")
    where = [sys.executable, "-c", "import fedflower.strategies as s; print(s.__file__)"]
    assert subprocess.check_output(where, env=outside, cwd=tmp_path, text=True).startswith(str(tmp_path / "site"))
    (tmp_path / "checkout.fab").write_bytes(build_fab_from_disk(stage_app(tmp_path / "app")))
    accept = "from fedflower.site.bundle import read_bundle; read_bundle(open('checkout.fab', 'rb').read())"
    subprocess.run([sys.executable, "-c", accept], env=outside, cwd=tmp_path, check=True)  # as a device would
    done = fedflower("run", "digits-gossip", "--set", "strategy=fedavg", "--out", "run", env=outside, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert load_run(tmp_path / "run").accuracy()["final"] >= 0.85


def test_the_readmes_tour_works(tmp_path):
    tour = re.search(r"In the rest of the tour.*?```bash\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    write_images(tmp_path / "photos", {"cat": 20, "dog": 20}, 40)
    commands = [shlex.split(line, comments=True) for line in tour.splitlines()]
    assert len(commands) > 5
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    folder = tmp_path
    for program, *arguments in filter(None, commands):
        if program == "cd":
            folder /= arguments[0]
            continue
        assert program == "fedflower"
        if arguments == ["doctor"]:  # it has tests of its own
            continue
        # The tests of studies run these for real, at a smaller size.
        done = fedflower(*arguments, *(["--dry-run"] if arguments[0] in ("compare", "sweep") else []), cwd=folder)
        assert done.returncode == 0, f"{arguments}: {done.stderr}"
