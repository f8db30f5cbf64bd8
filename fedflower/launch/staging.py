"""A folder that `flwr run` accepts as this app, from a checkout or a wheel alike."""

import shutil
import tomllib
from pathlib import Path

import tomli_w

import fedflower
from fedflower.config import Config


def stage_app(target: Path) -> Path:
    """Holds the code alone: Flower walks the whole of an app's folder, and a checkout may hold much else."""
    package = Path(fedflower.__file__).parent
    is_wheel = (package / "app.toml").exists()
    sources = {package: target / "fedflower"}
    if not is_wheel:
        sources |= {package.parent / name: target / "fedflower" / name for name in ("strategies", "topologies")}
    for source, destination in sources.items():
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns("__pycache__", "*.pyi", "*.toml"))

    project = tomllib.loads((package / "app.toml" if is_wheel else package.parent / "pyproject.toml").read_text())
    metadata = {key: value for key, value in project["project"].items() if key not in ("readme", "license")}
    app = {**project["tool"]["flwr"]["app"], "fab-include": ["fedflower/**/*.py"], "config": Config().to_dict()}
    (target / "pyproject.toml").write_text(tomli_w.dumps({"project": metadata, "tool": {"flwr": {"app": app}}}))
    return target
