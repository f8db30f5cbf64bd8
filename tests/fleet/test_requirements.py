"""What a device installs, against what the project claims."""

import tomllib
from importlib.metadata import requires

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FROM_FLOWER = {"click", "cryptography", "httpx", "rich", "typer"}
FOR_REPORTS = {"jinja2", "matplotlib"}


def test_a_device_needs_the_same_versions_but_no_ray_and_nothing_for_reports():
    wanted = (line for line in PROJECT["dependencies"] if Requirement(line).name not in FROM_FLOWER | FOR_REPORTS)
    listed = [line for line in (ROOT / "device-requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert listed == [line.replace("simulation,", "") for line in wanted]


def test_flower_brings_ray_on_every_python_that_is_admitted():
    rays = [each for each in map(Requirement, requires("flwr")) if each.name == "ray"]
    for version in SpecifierSet(PROJECT["requires-python"]).filter(f"3.{minor}.0" for minor in range(30)):
        machine = {"python_full_version": version, "sys_platform": "linux", "extra": "simulation"}
        assert any(ray.marker.evaluate(machine) for ray in rays), version
