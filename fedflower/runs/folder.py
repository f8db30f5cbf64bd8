"""Choose, lock and write a run folder."""

import json
import math
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from fedflower.base.errors import InputError
from fedflower.config import KEYS, Config, Role
from fedflower.runs.atomic import write_bytes, write_json
from fedflower.runs.reader import read_json

LOG_FILE, LOCK_FILE = "flower.log", ".lock"
_RESERVE_BYTES = 2**17
# What a run that died while it was being set up can leave.
_SET_UP_FILES = {"checkpoint", "config.toml", "partition.json", "labels.json"}


def check_unused(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"output-dir {folder} is a file. Choose a new folder.")
    names = {file.name for file in folder.glob("*") if not file.name.startswith(".")} - {LOG_FILE}
    if "run.json" in names:
        raise InputError(
            f"{folder} already holds a run. Choose another folder, or continue it with `fedflower resume`."
        )
    if names and not ((folder / LOCK_FILE).exists() and "checkpoint" in names and names <= _SET_UP_FILES):
        raise InputError(f"output-dir {folder} is not empty. Choose a new or an empty folder.")


def new_folder(config: Config) -> Path:
    """Create the folder that `output-dir` names, or a fresh one under runs/."""
    try:
        if config.output_dir:
            folder = Path(config.output_dir).expanduser().resolve()
            check_unused(folder)
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        mode = config.strategy.rpartition(":")[2] + (
            f"-{Path(config.topology).stem}" if config.traits.uses_graph else ""
        )
        name = f"{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9]+', '-', mode)}"
        for number in count(1):
            folder = Path("runs", name if number == 1 else f"{name}-{number}").resolve()
            folder.parent.mkdir(exist_ok=True)
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            break
        return folder
    except OSError as error:
        raise InputError(f"Cannot create the run folder: {error}. Set output-dir to a place you can write.") from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock when its holder dies, however that happens."""
    lock = FileLock(folder / LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder} is in use by a live run. Wait for it, or stop it first.") from None
    try:
        yield
    finally:
        lock.release()


def write_config(folder: Path, config: Config) -> None:
    """Write the config without the keys that point at this folder, so that the file can start another run."""
    reusable = config.replace(**{name: key.default for name, key in KEYS.items() if key.role is Role.LAUNCH})
    with suppress(OSError, ValueError):
        if tomllib.loads((folder / "config.toml").read_text("utf-8-sig")) == reusable.to_dict():
            return  # and so the user's comments stay
    write_bytes(folder / "config.toml", tomli_w.dumps(reusable.to_dict()).encode())


@contextmanager
def room_for_the_status(folder: Path) -> Iterator[None]:
    """Holds some disk space, and frees it at the end, so that a run can say why it stopped on a full disk too."""
    reserve = folder / ".reserve"
    try:
        reserve.write_bytes(os.urandom(_RESERVE_BYTES + (folder / "run.json").stat().st_size))
        yield
    finally:
        reserve.unlink(missing_ok=True)


def set_status(folder: Path, status: str, error: str = "", **changes: Any) -> None:
    info = {key: value for key, value in read_json(folder / "run.json").items() if key not in ("error", "ended_early")}
    write_json(
        folder / "run.json", {**info, **changes, "status": status, **({"error": error} if error else {})}, indent=2
    )


def append_metrics(folder: Path, line: dict[str, Any]) -> None:
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in line.items()}
    with open(folder / "metrics.jsonl", "a") as file:
        file.write(json.dumps(finite) + "\n")
        file.flush()
        os.fsync(file.fileno())


def cut_metrics(folder: Path, rounds: int) -> None:
    """Drop the lines of rounds that no checkpoint holds. They will be run again."""
    with open(folder / "metrics.jsonl", "a+b") as file:
        file.seek(0)
        file.truncate(sum(len(file.readline()) for _ in range(rounds)))


def kept_model_file(folder: Path, server_round: int, client: int | None = None) -> Path:
    """A client's model after its training in that round; without a client, that round's aggregate."""
    name = "server" if client is None else f"client-{client}"
    return folder / "kept" / f"round-{server_round}" / f"{name}.safetensors"
