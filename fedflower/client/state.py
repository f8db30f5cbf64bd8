"""The folder in which a device keeps what must outlast its processes. Only its user can read any of it."""

import os
import re
import secrets
from pathlib import Path

from filelock import FileLock
from flwr.app import UserConfig

from fedflower.base import owner_only

_KEY_FILE, _KEY_BYTES = "fingerprint-key", 32
# The folder may be one that holds other things too.
_OURS = re.compile(rf"[0-9a-f]{{32}}|frozen-\w+\.safetensors|({_KEY_FILE}|privacy-spent)(\.json|\.lock)?")


def state_folder(node_config: UserConfig, run_id: str = "") -> Path:
    default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "fedflower"
    return Path(str(node_config.get("state-dir", default))).expanduser() / Path(run_id).name


def close_state(node_config: UserConfig) -> None:
    """Earlier releases left it to the umask."""
    folder = state_folder(node_config)
    if "state-dir" not in node_config:
        owner_only.close(folder)
    for path in folder.glob("*"):
        if _OURS.fullmatch(path.name):
            owner_only.close_all(path)


def make_state_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def fingerprint_key(node_config: UserConfig) -> bytes:
    file = state_folder(node_config) / _KEY_FILE
    make_state_folder(file.parent)
    with FileLock(file.with_suffix(".lock"), mode=0o600):
        file.touch(mode=0o600)
        if file.stat().st_size < _KEY_BYTES:
            with file.open("wb") as stream:
                stream.write(secrets.token_bytes(_KEY_BYTES))
                stream.flush()
                os.fsync(stream.fileno())
        return file.read_bytes()
