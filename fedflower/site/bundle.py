"""The code that travels with a run. A device compares it with its own, and never unpacks or imports it."""

import io
import tomllib
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from flwr.supercore.constant import TaskType
from flwr.supercore.run import Run

import fedflower
from fedflower import strategies, topologies
from fedflower.base.plugins import imported_by
from fedflower.base.text import first_few, printable
from fedflower.client.approved_code import Sources
from fedflower.client.causes import TellableError

APP_ID = "fedflower/fedflower"
_COMPONENTS = {"serverapp": "fedflower.server_app:app", "clientapp": "fedflower.client_app:app"}
_BESIDE_THE_PACKAGE = ("strategies/", "topologies/")  # in a checkout
_PRESETS = "fedflower/configs/__init__.py"  # only a wheel has it, and no node imports it
_MOST_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Bundle:
    loose: Sources
    """The modules that came beside fedflower."""

    def sources_of(self, spec: str) -> Sources:
        """A plug-in's module, with the other loose ones that it imports. Empty where it did not come along."""
        found: Sources = {}
        waiting = [spec.rpartition(":")[0]]
        while waiting:
            name = f"{waiting.pop()}.py"
            if name in self.loose and name not in found:
                found[name] = self.loose[name]
                waiting += imported_by(found[name], "")
        return found


def check_app(run: Run) -> None:
    if run.primary_task_type != TaskType.SERVER_APP:
        raise TellableError(f"it runs only fedflower, and no task of the kind {_shown(run.primary_task_type)}.")
    if run.fab_id != APP_ID:
        raise TellableError(f"it runs only fedflower, and not the app {_shown(run.fab_id)}.")
    if run.fab_version != fedflower.__version__:
        raise TellableError(
            f"it has fedflower {fedflower.__version__} installed, and the run {_shown(run.fab_version)}."
        )


def read_bundle(content: bytes) -> Bundle:
    """Refuses any but the installed code, since a server and a device that differ could give a wrong result."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MOST_BYTES:
                raise ValueError("too large")
            components = tomllib.loads(archive.read("pyproject.toml").decode())["tool"]["flwr"]["app"]["components"]
            files = {name: archive.read(name) for name in archive.namelist() if name.endswith(".py")}
    except (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError, RuntimeError):
        raise TellableError("it cannot read the run's bundle.") from None
    if components != _COMPONENTS:
        raise TellableError("it runs only fedflower, and the run's bundle starts another app.")
    files = {
        f"fedflower/{name}" if name.startswith(_BESIDE_THE_PACKAGE) else name: text for name, text in files.items()
    }
    theirs = {name: text.replace(b"\r\n", b"\n") for name, text in files.items() if name.startswith("fedflower/")}
    ours = _installed()
    if differing := sorted(name for name in (theirs | ours).keys() - {_PRESETS} if theirs.get(name) != ours.get(name)):
        raise TellableError(
            f"the run's code differs from the fedflower {fedflower.__version__} that is installed there, in "
            f"{first_few(map(_shown, differing), 3)}. Install the same on the device and on your own machine."
        )
    return Bundle({name: text for name, text in files.items() if name.removesuffix(".py").isidentifier()})


def _installed() -> Sources:
    sources = {}
    for package in (fedflower, strategies, topologies):
        folder = Path(str(package.__file__)).parent
        for file in folder.rglob("*.py"):
            name = Path(*package.__name__.split("."), file.relative_to(folder)).as_posix()
            sources[name] = file.read_bytes().replace(b"\r\n", b"\n")
    return sources


def _shown(text: str) -> str:
    return printable(text[:100])
