"""Stock architectures by name."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.models.attention_cache import without_attention_cache
from fedflower.models.lenet import LeNet
from fedflower.models.names import BUILT_IN, TIMM_ALIASES, timm_name, timm_weights
from fedflower.models.outputs import TrainingOutput, class_layers, training_outputs
from fedflower.models.own_models import build_own, takes_grey
from fedflower.models.provenance import seen_size
from fedflower.models.tracing import SHAPE_ERRORS, Call, blank_images, trace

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
        projection = config.moon_projection if config.local_rule == "moon" else 0
        return cls(config.model, num_classes, seen_size(config) or image_size, projection)

    def build(self, pretrained: bool = False) -> nn.Module:
        model = without_attention_cache(self._stock(pretrained))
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
        try:
            calls, logits = trace(model, blank_images(model, self.input_size))
        except SHAPE_ERRORS as error:
            raise self._wrong_size(error) from None
        if not isinstance(logits, torch.Tensor):
            raise InputError(
                f"model = {self.name!r} must return (1, {self.num_classes}) for one image in evaluation mode, not a "
                f"{type(logits).__name__}. Return only the logits."
            )
        if (shape := tuple(logits.shape)) != (1, self.num_classes):
            raise InputError(f"model = {self.name!r} must return (1, {self.num_classes}) for one image, not {shape}.")
        return calls

    def head(self, calls: list[Call]) -> Call:
        """The classifier: the last layer that gives one number per class. Its input is the model's features."""
        for call in reversed(calls):
            if call.output_shape[1] == self.num_classes:
                return call
        raise InputError(f"model = {self.name!r} must end in a linear layer with {self.num_classes} outputs.")

    def heads(self, model: nn.Module, calls: list[Call]) -> tuple[str, ...]:
        """The classifier's name, after those of any others: a distilled DeiT has two, and GoogLeNet three."""
        main = self.head(calls).name
        outputs = self._training_outputs(model) if len(class_layers(model, self.num_classes)) > 1 else []
        return (*dict.fromkeys(name for output in outputs for name in output.heads if name != main), main)

    def check_training(self, model: nn.Module) -> list[str]:
        """Refuse a model that works only in evaluation mode. The notes say how it is fitted to the run."""
        if self.name in BUILT_IN:
            return []
        head, outputs = self.head(self.trace(model)).name, self._training_outputs(model)
        head_is_later = any(head in output.heads for output in outputs[1:]) and head not in outputs[0].heads
        if not outputs or outputs[0].shape != (2, self.num_classes) or head_is_later:
            raise InputError(f"In training mode, model = {self.name!r} must return its logits, alone or first.")
        notes = []
        if takes_grey(model):
            notes.append(f"{self.name} takes one channel, so it gets the mean of red, green and blue.")
        if len(outputs) > 1:
            notes.append(f"{self.name} has auxiliary outputs in training. The loss uses only its main logits.")
        return notes

    def _training_outputs(self, model: nn.Module) -> list[TrainingOutput]:
        try:
            return training_outputs(model, blank_images(model, self.input_size, count=2), self.num_classes)
        except SHAPE_ERRORS as error:
            raise self._wrong_size(error, " in training mode") from None

    def _wrong_size(self, error: Exception, when: str = "") -> InputError:
        return InputError(
            f"model = {self.name!r} cannot take images of {self.input_size} pixels{when}: {error}. Change input-size."
        )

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
        return build_own(self.name, self.num_classes, self.input_size)
