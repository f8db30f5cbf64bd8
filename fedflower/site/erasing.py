"""Erase what runs have left on a device. Its log, its privacy books and the site's own photos stay."""

import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from fedflower.site.device import InstalledDevice
from fedflower.site.log import ANSWER, END

_SILENCE = timedelta(hours=24)  # a run that was killed never says that it has ended
_CACHES = ("datasets", "features")


@dataclass
class Leftovers:
    runs: list[Path] = field(default_factory=list)
    shared: list[Path] = field(default_factory=list)
    """The caches and frozen weights, which a later run makes again."""
    unfinished: list[str] = field(default_factory=list)
    """The runs that may still be going on."""

    @property
    def size(self) -> int:
        """A run's images are hard links to the cache's."""
        files = (file for path in self.runs + self.shared for file in [path, *path.rglob("*")] if file.is_file())
        return sum({(status.st_dev, status.st_ino): status.st_size for status in map(Path.stat, files)}.values())

    def erase(self) -> None:
        for path in self.runs + self.shared:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def run_folders(state: Path) -> list[Path]:
    return sorted(path for path in state.glob("*") if re.fullmatch("[0-9a-f]{32}", path.name))


def leftovers(device: InstalledDevice, older_than: timedelta, with_unfinished: bool) -> Leftovers:
    now, found = datetime.now(UTC), Leftovers()
    latest = {entry["run"]: entry for entry in device.log.entries() if entry["event"] in (ANSWER, END)}
    for folder in run_folders(device.state):
        entry = latest.get(folder.name) or {"event": END, "time": datetime.fromtimestamp(folder.stat().st_mtime, UTC)}
        if entry["event"] != END and now - entry["time"] < _SILENCE and not with_unfinished:
            found.unfinished.append(folder.name)
        elif now - entry["time"] >= older_than:
            found.runs.append(folder)
    if not found.unfinished:
        found.shared = [path for path in _shared(device) if path.exists()]
    return found


def _shared(device: InstalledDevice) -> Iterable[Path]:
    yield from device.state.glob("frozen-*.safetensors")
    if device.last_start:
        yield from (Path(device.last_start["cache"], name) for name in _CACHES)
