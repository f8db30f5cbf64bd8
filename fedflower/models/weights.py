"""The first model of a run: seeded, downloaded or read from a file. Only the server needs it."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fedflower.base.errors import InputError
from fedflower.base.seeds import generator
from fedflower.config import Config
from fedflower.models.architectures import Architecture, timm_name, timm_weights

_HUB_SECONDS = 10


def initial_model(config: Config, architecture: Architecture) -> nn.Module:
    name = timm_name(config.model)
    pretrained = name is not None and config.pretrained and not config.init_weights
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(generator(config.seed, "model").integers(2**63)))
        model = _pretrained(architecture, str(name)) if pretrained else architecture.build()
    if config.init_weights:
        _load_all_but_a_foreign_head(model, architecture, Path(config.init_weights).expanduser())
    return model


def read_state(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {file} as a safetensors state dict: {error}") from None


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


def _load_all_but_a_foreign_head(model: nn.Module, architecture: Architecture, file: Path) -> None:
    given, own = read_state(file), model.state_dict()
    head = architecture.head(architecture.trace(model)).name
    prefix = (head.rpartition(".")[0] if architecture.projection else head) + "."
    if any(key not in given or given[key].shape != own[key].shape for key in own if key.startswith(prefix)):
        given = {key: value for key, value in given.items() if not key.startswith(prefix)}
        given |= {key: value for key, value in own.items() if key.startswith(prefix)}
    problems = [f"it lacks {key}" for key in own if key not in given and not key.endswith("num_batches_tracked")]
    problems += [f"the model has no {key}" for key in given if key not in own]
    for key in own:
        if key in given and given[key].shape != own[key].shape:
            problems.append(f"{key} is {tuple(given[key].shape)}, not {tuple(own[key].shape)}")
        elif key in given and not given[key].isfinite().all():
            problems.append(f"{key} holds NaN or infinity")
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(
            f"init-weights {file} does not fit model = {architecture.name!r}: {'; '.join(problems[:3])}{more}."
        )
    model.load_state_dict(given, strict=False)
