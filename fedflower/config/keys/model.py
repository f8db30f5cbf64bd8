"""The model, its first weights and its input."""

from typing import Literal

from fedflower.config.keys.declaration import Keys, When, key

BUILT_IN_MODELS = ("cnn", "resnet18-gn")
_FROM_TIMM = When(
    "the model is timm's, without `init-weights`",
    lambda config, traits: not (config.model in BUILT_IN_MODELS or ":" in config.model or config.init_weights),
)


class ModelKeys(Keys):
    owner = "model"

    model: str = key(
        "cnn", "`cnn`, `resnet18-gn`, `dinov2-small`, `efficientnet-b0`, `resnet50`, `vit-small` or a timm name",
        plugin="function", names_itself=True, min_length=1,
    )  # fmt: skip
    pretrained: bool = key(True, "Start from the published weights, with a new head", read=_FROM_TIMM)
    init_weights: str = key(
        "", "A safetensors state dict to start from; wins over `pretrained`", path="server", stays_on_server=True
    )
    input_size: int = key(
        0, "Side that the model sees; 0 is that of its first weights or of timm, else the cached size", ge=0, le=1024
    )
    normalization: Literal["dataset", "half", "imagenet", "model"] = key(
        "dataset", "Source of the pixel mean and deviation; `auto` is `model`, the first weights' own, where known",
        is_automatic=True,
    )  # fmt: skip
