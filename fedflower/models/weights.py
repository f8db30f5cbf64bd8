"""The first model of a run: seeded, downloaded or read from a file. Only the server needs it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from fedflower.base.errors import InputError
from fedflower.base.seeds import generator
from fedflower.config import Config
from fedflower.models.architectures import Architecture, timm_name, timm_weights
from fedflower.models.fitting import load_fitted
from fedflower.models.provenance import provenance_of

_HUB_SECONDS = 10
_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".tar")


def initial_model(config: Config, architecture: Architecture) -> nn.Module:
    return initial_model_and_notes(config, architecture)[0]


def initial_model_and_notes(
    config: Config, architecture: Architecture, classes: Sequence[str] = ()
) -> tuple[nn.Module, list[str]]:
    """The notes say what was done to make the model and its weights fit the run."""
    name = timm_name(config.model)
    pretrained = name is not None and config.pretrained and not config.init_weights
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(generator(config.seed, "model").integers(2**63)))
        model = _pretrained(architecture, str(name)) if pretrained else architecture.build()
    notes = architecture.check_training(model)
    if config.init_weights:
        notes += _load(model, architecture, config, classes)
    return model, notes


def read_state(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        remedy = " A pickle can run code, so it is never read. Write the state dict with safetensors.torch.save_file."
        is_pickle = file.suffix.lower() in _PICKLE_SUFFIXES and file.is_file()
        raise InputError(f"Cannot read {file} as a safetensors state dict: {error}.{remedy * is_pickle}") from None


def file_content(state: dict[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """safetensors writes metadata in any order. Here it is sorted, so that equal models give equal files."""
    content = save(state, dict(metadata))
    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length]) | {"__metadata__": dict(sorted(metadata.items()))}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([len(text).to_bytes(8, "little"), text, memoryview(content)[8 + length :]])


def _pretrained(architecture: Architecture, name: str) -> nn.Module:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    remedy = "Give init-weights a safetensors file, or set pretrained = false."
    repository = timm_weights(name).hf_hub_id
    if not repository:
        raise InputError(f"model = {architecture.name!r} has no published weights on the Hub. {remedy}")
    try:
        # Asking for the safetensors file first bounds the wait, and keeps timm from falling back on a pickle.
        if not isinstance(try_to_load_from_cache(repository, "model.safetensors"), str):
            get_hf_file_metadata(hf_hub_url(repository, "model.safetensors"), timeout=_HUB_SECONDS)
        return architecture.build(pretrained=True)
    except InputError:
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"Cannot download {repository} for model = {architecture.name!r} ({cause}). {remedy}"
        ) from None


def _load(model: nn.Module, architecture: Architecture, config: Config, classes: Sequence[str]) -> list[str]:
    file, provenance = Path(config.init_weights).expanduser(), provenance_of(config)
    given, learnt = read_state(file), provenance.classes if provenance else ()
    try:
        return [f"Weights {file.name}: {note}" for note in load_fitted(model, architecture, given, learnt, classes)]
    except InputError as error:
        raise InputError(f"init-weights {file} does not fit model = {architecture.name!r}: {error}.") from None
