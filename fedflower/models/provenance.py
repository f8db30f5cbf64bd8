"""What a run's first weights say of their training. Importing this needs no torch."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt
from safetensors import SafetensorError, safe_open

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data.dataset import Channels
from fedflower.models.names import ALIAS_SIZES, timm_has_batchnorm, timm_name, timm_weights
from fedflower.runs.reader import read_json


class Scaling(BaseModel):
    mean: Channels
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class Provenance(BaseModel):
    """The fields are those of run.json."""

    classes: tuple[str, ...]
    input_size: PositiveInt
    normalization: Scaling

    def metadata(self, server_round: int) -> dict[str, str]:
        return {key: json.dumps(value) for key, value in {"round": server_round, **self.model_dump()}.items()}


def provenance_of(config: Config) -> Provenance | None:
    """What the file `init-weights` says of its training, or None unless fedflower wrote it."""
    if not config.init_weights:
        return None
    file = Path(config.init_weights).expanduser().resolve()
    try:
        with safe_open(file, "numpy") as opened:
            metadata = opened.metadata() or {}
    except (OSError, SafetensorError):
        return None  # loading the weights says what is wrong
    is_whole = metadata.keys() >= Provenance.model_fields.keys()
    info = _run_beside(file) if "round" in metadata and not is_whole else None
    try:
        info = {key: json.loads(metadata[key]) for key in Provenance.model_fields} if is_whole else info
        return Provenance.model_validate(info) if info else None
    except ValueError:
        raise InputError(
            f"init-weights {file}: the classes, input size or normalization that are stored with it are damaged."
        ) from None


def seen_size(config: Config) -> int:
    """The side that the model sees. 0 where it takes the images as they are cached."""
    if config.input_size:
        return config.input_size
    if provenance := provenance_of(config):
        return provenance.input_size
    if config.model in ALIAS_SIZES:
        return ALIAS_SIZES[config.model]
    return int(timm_weights(name).input_size[-1]) if (name := timm_name(config.model)) else 0


def has_batchnorm(config: Config) -> bool:
    """Whether the trained weights that a run starts from have running statistics."""
    if name := timm_name(config.model):
        return timm_has_batchnorm(name)
    with suppress(OSError, SafetensorError), safe_open(Path(config.init_weights).expanduser(), "numpy") as opened:
        names = opened.keys()
        return any(name.endswith("running_mean") for name in names)
    return False


def run_folder_of(file: Path) -> Path | None:
    """Kept models lie in kept/round-N of their run."""
    folder = file.parents[2] if file.parent.parent.name == "kept" else file.parent
    return folder if (folder / "run.json").is_file() else None


def _run_beside(file: Path) -> Mapping[str, Any] | None:
    """Files of earlier releases hold only their round."""
    return read_json(folder / "run.json") if (folder := run_folder_of(file)) else None
