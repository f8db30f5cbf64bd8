"""The last layer of a model whose logits are a linear function of one vector of features per image."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.models.outputs import all_outputs


@dataclass(frozen=True)
class LinearHead:
    """A distilled DeiT has two such layers, whose logits it averages. Their inputs then form one vector."""

    names: tuple[str, ...]
    widths: tuple[int, ...]

    @classmethod
    def of(cls, module: nn.Module, names: Sequence[str], input_size: int) -> Self | None:
        """There is none where anything but a mean or a softmax follows the layers `names`."""
        like, generator = next(module.parameters()), torch.Generator().manual_seed(0)
        own = {key: value for key, value in module.named_parameters() if key.rpartition(".")[0] in names}
        trial = {key: torch.randn(value.shape, generator=generator).to(like) for key, value in own.items()}
        images = torch.randn(2, 3, input_size, input_size, generator=generator).to(like)
        was_training = module.training
        with torch.no_grad(), recorded_inputs(module.eval(), names) as seen:
            logits = all_outputs(torch.func.functional_call(module, trial, (images,)))[0]
        module.train(was_training)
        head = cls(tuple(seen), tuple(each.shape[1] for each in seen.values()))
        if not seen or any(
            trial.get(f"{name}.weight", like[:0]).numel() != logits.shape[1] * seen[name].shape[1] for name in seen
        ):
            return None
        expected, found = (each.log_softmax(1) for each in (logits, head.logits(torch.cat([*seen.values()], 1), trial)))
        return head if torch.allclose(found, expected, rtol=1e-3, atol=1e-3 * float(expected.abs().max())) else None

    @property
    def width(self) -> int:
        return sum(self.widths)

    def logits(self, features: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """`tensors` has the layers' weights under their names in the model."""
        parts = zip(self.names, features.split(self.widths, 1), strict=True)
        each = [
            functional.linear(part, tensors[f"{n}.weight"].flatten(1), tensors.get(f"{n}.bias")) for n, part in parts
        ]
        return each[0] if len(each) == 1 else torch.stack(each).mean(0)

    def features_and_logits(self, module: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        with recorded_inputs(module, self.names) as seen:
            logits = module(images)
        return torch.cat([seen[name] for name in self.names], 1), logits


def as_row(inputs: Tensor) -> Tensor:
    """A convolution that comes before the pooling is as linear in the mean of its map."""
    return inputs.mean((2, 3)) if inputs.ndim == 4 else inputs.flatten(1)


@contextmanager
def recorded_inputs(module: nn.Module, names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    seen: dict[str, Tensor] = {}

    def record(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen[name] = as_row(inputs[0])

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(module.get_submodule(name).register_forward_pre_hook(partial(record, name)))
        yield seen
