"""A folder that `flwr run` accepts as this app, from a checkout or a wheel alike."""

import shutil
import tomllib
from collections.abc import Mapping
from pathlib import Path

import tomli_w

import fedflower
from fedflower.base.plugins import is_plugin, loose_files
from fedflower.config import KEYS, Config, Scalar


def stage_app(target: Path, settings: Mapping[str, Scalar] | None = None) -> Path:
    """Holds the code alone: Flower walks the whole of an app's folder, and a checkout may hold much else.

    The user's own modules that `settings` name go along, for a remote server, and for its devices to approve.
    """
    package = Path(fedflower.__file__).parent
    is_wheel = (package / "app.toml").exists()
    sources = {package: target / "fedflower"}
    if not is_wheel:
        sources |= {package.parent / name: target / "fedflower" / name for name in ("strategies", "topologies")}
    for source, destination in sources.items():
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns("__pycache__", "*.pyi", "*.toml"))

    own = _own_files(settings or {})
    for name, file in own.items():
        shutil.copyfile(file, target / name)

    project = tomllib.loads((package / "app.toml" if is_wheel else package.parent / "pyproject.toml").read_text())
    metadata = {key: value for key, value in project["project"].items() if key not in ("readme", "license")}
    app = {**project["tool"]["flwr"]["app"], "fab-include": ["fedflower/**/*.py", *own], "config": Config().to_dict()}
    (target / "pyproject.toml").write_text(tomli_w.dumps({"project": metadata, "tool": {"flwr": {"app": app}}}))
    return target


def _own_files(settings: Mapping[str, Scalar]) -> dict[str, Path]:
    """Loose modules only. A package, or code that opens files beside itself, must be installed on every machine."""
    own: dict[str, Path] = {}
    for key, spec in settings.items():
        if key in KEYS and KEYS[key].plugin and KEYS[key].path != "operator" and is_plugin(str(spec)):
            own |= loose_files(str(spec))
    return own
