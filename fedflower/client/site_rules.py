"""What an answer needs to know of its site. A device's policy reaches its trainer as keys of the node config."""

from pathlib import Path

from flwr.app import UserConfig

from fedflower.base import owner_only
from fedflower.client.causes import TellableError
from fedflower.client.state import make_state_folder, state_folder

LEAST_IMAGES = "least-images"
STAFF_FOLDER = "for-staff"


def least_images(node_config: UserConfig) -> int:
    value = node_config.get(LEAST_IMAGES, 1)
    if type(value) is not int or value < 1:
        raise TellableError(f"Its --node-config needs a whole number from 1 as {LEAST_IMAGES}.")
    return value


def has_enough_images(node_config: UserConfig, count: int) -> bool:
    """Whether a statistic of `count` images may leave the device. One of no images tells nothing of any."""
    return not 0 < count < least_images(node_config)


def staff_folder(node_config: UserConfig, run_id: str) -> Path:
    """A run's folder for files that the device's staff should read, and that never leave it."""
    make_state_folder(state := state_folder(node_config))
    owner_only.make_folder(state / STAFF_FOLDER)
    owner_only.make_folder(folder := state / STAFF_FOLDER / Path(run_id).name)
    return folder
