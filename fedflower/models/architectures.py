"""Stock architectures by name."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from fedflower.base.errors import InputError
from fedflower.base.plugins import load_object
from fedflower.config import Config
from fedflower.models.lenet import LeNet
from fedflower.models.names import BUILT_IN, TIMM_ALIASES, timm_name, timm_weights
from fedflower.models.tracing import Call, trace

__all__ = ["BUILT_IN", "TIMM_ALIASES", "Architecture", "timm_name", "timm_weights"]


@dataclass(frozen=True)
class Architecture:
    """What it takes to build a model again, anywhere."""

    name: str
    num_classes: int
    input_size: int
    projection: int = 0

    @classmethod
    def of(cls, config: Config, num_classes: int, image_size: int) -> "Architecture":
        size = config.input_size
        if not size and (name := timm_name(config.model)):
            size = timm_weights(name).input_size[-1]
        projection = config.moon_projection if config.local_rule == "moon" else 0
        return cls(config.model, num_classes, size or image_size, projection)

    def build(self, pretrained: bool = False) -> nn.Module:
        model = self._stock(pretrained)
        if self.projection:
            head = self.head(self.trace(model))
            width = head.input_shape[-1]
            layers = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, self.projection)
            model.set_submodule(head.name, nn.Sequential(*layers, nn.Linear(self.projection, self.num_classes)))
        return model

    def with_state(self, state: Mapping[str, torch.Tensor]) -> nn.Module:
        """The stock model with stored weights, in their precision."""
        model = self.build().to(next(value.dtype for value in state.values() if value.is_floating_point()))
        try:
            model.load_state_dict(state, strict=True)
        except RuntimeError as error:
            raise InputError(f"The stored weights no longer fit model = {self.name!r}: {error!s:.400}") from None
        return model

    def trace(self, model: nn.Module) -> list[Call]:
        images = torch.zeros(1, 3, self.input_size, self.input_size, dtype=next(model.parameters()).dtype)
        try:
            calls, logits = trace(model, images)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"model = {self.name!r} cannot take RGB images of {self.input_size} pixels: {error}. Change input-size."
            ) from None
        if (shape := tuple(getattr(logits, "shape", ()))) != (1, self.num_classes):
            raise InputError(f"model = {self.name!r} must return (1, {self.num_classes}) for one image, not {shape}.")
        return calls

    def head(self, calls: list[Call]) -> Call:
        """The classifier: the last layer that gives one number per class. Its input is the model's features."""
        for call in reversed(calls):
            if call.output_shape[1] == self.num_classes:
                return call
        raise InputError(f"model = {self.name!r} must end in a linear layer with {self.num_classes} outputs.")

    def _stock(self, pretrained: bool) -> nn.Module:
        if self.name == "cnn":
            return LeNet(self.num_classes, self.input_size)
        if self.name == "resnet18-gn":
            from torchvision.models import resnet18

            return resnet18(num_classes=self.num_classes, norm_layer=lambda channels: nn.GroupNorm(2, channels))
        if name := timm_name(self.name):
            import timm

            size = {"img_size": self.input_size} if timm_weights(name).fixed_input_size else {}
            return timm.create_model(name, pretrained=pretrained, num_classes=self.num_classes, **size)  # type: ignore[arg-type]
        function = load_object(self.name, "model")
        try:
            model = function(self.num_classes)
        except Exception as error:
            raise InputError(f"model = {self.name!r}: calling it with the number of classes raised {error!r}") from None
        if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
            raise InputError(f"model = {self.name!r} must return a torch.nn.Module that has parameters.")
        return model
