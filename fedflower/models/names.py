"""The names of models, and what timm says of them. Importing this needs no torch."""

from functools import cache
from typing import Any

from fedflower.base.errors import InputError, did_you_mean
from fedflower.base.plugins import is_plugin

BUILT_IN = ("cnn", "resnet18-gn")
# timm's default ViT-S has seen ImageNet-21k, which would favour it over the ResNet.
TIMM_ALIASES = {
    "vit-small": "vit_small_patch16_224.augreg_in1k",
    "resnet50": "resnet50.a1_in1k",
    "dinov2-small": "vit_small_patch14_dinov2.lvd142m",
    "efficientnet-b0": "efficientnet_b0.ra_in1k",
}
ALIAS_SIZES = {"dinov2-small": 224}  # timm's 518 pixels cost seven times as much


def timm_name(name: str) -> str | None:
    return None if name in BUILT_IN or is_plugin(name) else TIMM_ALIASES.get(name, name)


def libraries_for(name: str) -> tuple[str, ...]:
    """What building this model will import, beyond torch."""
    return ("timm",) if timm_name(name) else ("torchvision",) if name == "resnet18-gn" else ()


@cache
def timm_has_batchnorm(name: str) -> bool:
    import timm
    import torch

    timm_weights(name)  # refuses an unknown name
    with torch.random.fork_rng(devices=[]):
        return any(key.endswith("running_mean") for key in timm.create_model(name).state_dict())


def timm_weights(name: str) -> Any:
    """timm's description of a model's published weights."""
    import timm
    from timm.models import PretrainedCfg

    if not timm.is_model(name):
        own = [*BUILT_IN, *TIMM_ALIASES]
        hint = did_you_mean(name, [*own, *timm.list_models()], count=3)
        raise InputError(f"Unknown model {name!r}.{hint} Use {', '.join(own)}, a timm name or module:function.")
    try:
        return timm.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise InputError(f"timm has no weights {name!r}.{did_you_mean(name, tagged, count=3)}") from None
