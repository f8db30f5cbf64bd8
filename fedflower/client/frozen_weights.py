"""A node's copy of the weights that never train. A device keeps them by their checksum."""

from flwr.app import RecordDict, UserConfig
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from fedflower.client.causes import TellableError, is_simulated
from fedflower.client.state import make_state_folder, state_folder
from fedflower.protocol.messages import FROZEN
from fedflower.runs.atomic import write_bytes
from fedflower.strategies import Model, from_record
from fedflower.strategies.arrays import checksum


def kept_checksums(node_config: UserConfig) -> tuple[str, ...]:
    files = state_folder(node_config).glob("frozen-*.safetensors")
    return tuple(sorted(file.stem.removeprefix("frozen-") for file in files))


def frozen_weights(expected: str, content: RecordDict, node_config: UserConfig) -> Model:
    """The weights with the `expected` checksum: from the message, the server's disk, or the device's own."""
    kept = state_folder(node_config) / f"frozen-{expected}.safetensors"
    if FROZEN in content.array_records:
        arrays = from_record(content.array_records[FROZEN])
        if not is_simulated():
            make_state_folder(kept.parent)
            write_bytes(kept, save(arrays))
            kept.chmod(0o600)
    elif FROZEN in content.config_records and is_simulated():
        arrays = load_file(str(content.config_records[FROZEN]["path"]))
    else:
        try:
            arrays = load_file(kept)
        except (OSError, SafetensorError):
            arrays = {}
    if checksum(arrays) != expected:
        if not is_simulated():
            kept.unlink(missing_ok=True)
        raise TellableError("it lacks the frozen weights, which its next message will bring")
    return arrays
