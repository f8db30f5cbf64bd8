"""One interface over every model: a flat vector of weights, features, and a head."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedflower.models.adapters import Adapters, is_adapter, merged
from fedflower.models.architectures import Architecture
from fedflower.models.fast_path import replace_convolutions
from fedflower.models.linear_head import LinearHead
from fedflower.models.outputs import all_outputs
from fedflower.models.resnet_trunk import ResNetTrunk
from fedflower.models.tap_conv import TapConv

_ALIGNMENT = 16  # elements; vector loads slow down when they straddle cache lines


@dataclass(frozen=True)
class Segment:
    """The place of one parameter or buffer in the flat vector."""

    name: str
    span: slice
    shape: torch.Size
    channels_last: bool

    @property
    def owner(self) -> str:
        return self.name.rpartition(".")[0]

    def shaped(self, flat: Tensor) -> Tensor:
        if not self.channels_last:
            return flat[self.span].view(self.shape)
        out_channels, in_channels, height, width = self.shape
        return flat[self.span].view(out_channels, height, width, in_channels).permute(0, 3, 1, 2)

    def flattened(self, tensor: Tensor) -> Tensor:
        return (tensor.permute(0, 2, 3, 1) if self.channels_last else tensor).reshape(-1)


class Network:
    """Takes over `module`. Its parameters, then its float buffers, become views of `flat`."""

    def __init__(
        self,
        module: nn.Module,
        architecture: Architecture,
        fast: bool,
        device: torch.device | str = "cpu",
        precision: str = "float32",
        adapters: Adapters | None = None,
    ) -> None:
        self.architecture, self.fast, self.device = architecture, fast, torch.device(device)
        self.dtype = torch.float64 if precision == "float64" else torch.float32
        self._autocast = precision == "bf16"
        calls = architecture.trace(module.to(self.dtype))
        self.head_names = architecture.heads(module, calls)
        self.head_name = self.head_names[-1]
        if adapters:
            adapters.add_to(module, calls, self.head_names)
        elif fast:
            replace_convolutions(module, calls)
        self.module = module.to(self.device)

        parameters = dict(module.named_parameters())
        if adapters:  # what trains must be one stretch of the flat vector
            order = sorted(parameters, key=lambda name: (self._is_a_heads(name), is_adapter(name)))
            parameters = {name: parameters[name] for name in order}
        persistent = module.state_dict().keys()
        buffers = {name: buffer for name, buffer in module.named_buffers() if name in persistent}
        statistics = {name: buffer for name, buffer in buffers.items() if buffer.is_floating_point()}
        self.counters = {name: buffer for name, buffer in buffers.items() if name not in statistics}
        self.tensors: dict[str, Tensor] = {**parameters, **statistics}
        segments, end = [], 0
        for name, tensor in self.tensors.items():
            start = -(-end // _ALIGNMENT) * _ALIGNMENT
            end = start + tensor.numel()
            segments.append(Segment(name, slice(start, end), tensor.shape, fast and tensor.ndim == 4))
        self.parameters, self.statistics = segments[: len(parameters)], segments[len(parameters) :]
        self.flat = torch.zeros(end, dtype=self.dtype, device=self.device)
        for segment in segments:
            tensor = self.tensors[segment.name]
            tensor.data = segment.shaped(self.flat).copy_(tensor.detach())
        self.travelling = slice(0, end)
        """The stretch of `flat` that `arrays` gives and `load` takes."""
        self._frozen: Tensor | None = None
        self.classify_elsewhere: Callable[[Any, np.ndarray], tuple[float, np.ndarray]] | None = None
        """Where set, scoring calls it with a split and its rows, and another process runs the present weights."""
        self._trunk: ResNetTrunk | None = None

    def skip_autograd(self, wanted: bool) -> None:
        """This suits only code that needs nothing but the weights' first derivatives. See ResNetTrunk."""
        has_trunk = self.fast and self.architecture.name == "resnet18-gn"
        self._trunk = ResNetTrunk(self.module) if wanted and has_trunk else None

    def __call__(self, images: Tensor, weights: Tensor | None = None) -> Tensor:
        """Logits of images, or of their features. `weights` is another flat vector to use, in evaluation mode."""
        if images.ndim == 2 and self.linear_head:
            heads = filter(self.in_a_head, self.parameters)
            return self.linear_head.logits(
                images, self.tensors if weights is None else {s.name: s.shaped(weights) for s in heads}
            )
        images = images if self.fast else images.contiguous()
        with self.autocast():
            if weights is None and self._trunk and self._trunk.serves(images):
                return self._trunk.logits(images)
            if weights is None:
                return all_outputs(self.module(images))[0].to(self.dtype)
            was_training = self.module.training
            try:
                tensors = {segment.name: segment.shaped(weights) for segment in self.parameters + self.statistics}
                return torch.func.functional_call(self.module.eval(), tensors, (images,)).to(self.dtype)
            finally:
                self.module.train(was_training)

    @cached_property
    def linear_head(self) -> LinearHead | None:
        return LinearHead.of(self.module, self.head_names, self.architecture.input_size)

    @contextmanager
    def differentiable_flat(self) -> Iterator[None]:
        """Within this, autograd follows `flat` too, so that a loss can have a term on the weights."""
        self.flat.requires_grad_(True)
        try:
            yield
        finally:
            self.flat.requires_grad_(False)

    def autocast(self) -> AbstractContextManager[Any]:
        if not self._autocast:
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def features_and_logits(self, images: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The head's input, a row per image, and its output."""
        if images.ndim == 2:
            return images, self(images, weights)
        seen: list[Tensor] = []
        with self.module.get_submodule(self.head_name).register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            logits = self(images, weights)
        return seen[-1].flatten(1).to(self.dtype), logits

    def layers(self) -> list[list[Segment]]:
        """The parameters, grouped by the module that owns them."""
        by_owner: dict[str, list[Segment]] = {}
        for segment in self.parameters:
            by_owner.setdefault(segment.owner, []).append(segment)
        return list(by_owner.values())

    def in_a_head(self, segment: Segment) -> bool:
        return self._is_a_heads(segment.name)

    def is_dormant(self, segment: Segment) -> bool:
        return segment.name.endswith("dormant") and isinstance(self.module.get_submodule(segment.owner), TapConv)

    def batchnorm_modules(self) -> set[str]:
        batchnorm = nn.modules.batchnorm._BatchNorm
        return {name for name, module in self.module.named_modules() if isinstance(module, batchnorm)}

    def hold_back_frozen(self) -> None:
        """From now on only the trained parameters travel. The rest, statistics and counters too, stays as it is."""
        trained = [segment.span for segment in self.parameters if self.tensors[segment.name].requires_grad]
        self.travelling, self._frozen = slice(trained[0].start, trained[-1].stop), self.flat.clone()

    def frozen_arrays(self) -> dict[str, np.ndarray]:
        """What `hold_back_frozen` keeps from travelling. It is empty before that."""
        if self._frozen is None:
            return {}
        flat = self._frozen.cpu().numpy()
        return {"before": flat[: self.travelling.start], "after": flat[self.travelling.stop :]} | self._counter_arrays()

    def load_frozen(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take another network's `frozen_arrays`, and hold them back."""
        self.hold_back_frozen()
        assert self._frozen is not None
        self._frozen[: self.travelling.start] = as_tensor(arrays["before"])
        self._frozen[self.travelling.stop :] = as_tensor(arrays["after"])
        self.flat.copy_(self._frozen)
        self._load_counters(arrays)

    def in_travelling(self, segments: Iterable[Segment]) -> list[slice]:
        """The places, in the array "weights", of those segments that travel."""
        start, stop = self.travelling.start, self.travelling.stop
        spans = (segment.span for segment in segments if start <= segment.span.start < stop)
        return [slice(span.start - start, span.stop - start) for span in spans]

    def arrays(self) -> dict[str, np.ndarray]:
        """The model as it travels. On a CPU, `weights` is a view that the next training overwrites."""
        return {"weights": self.flat[self.travelling].cpu().numpy()} | self.other_arrays()

    def other_arrays(self) -> dict[str, np.ndarray]:
        """What travels beside the weights."""
        return self._counter_arrays() if self._frozen is None else {}

    @contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        """Undoes all that happens to the weights, statistics and counters within it, from a copy on the device."""
        saved = [(tensor, tensor.clone()) for tensor in (self.flat, *self.counters.values())]
        yield
        for tensor, value in saved:
            tensor.copy_(value)

    def load(self, model: Mapping[str, np.ndarray | Tensor]) -> None:
        if self._frozen is not None:
            self.flat.copy_(self._frozen)  # the last client's rule may have changed them
        self.flat[self.travelling].copy_(as_tensor(model["weights"]))
        self._load_counters(model)

    def stock_state(self, model: Mapping[str, np.ndarray], initial: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`model` as a state dict of the stock architecture. `initial`, the first one, has the dormant weights."""
        flat = as_tensor(model["weights"])
        if frozen := self.frozen_arrays():
            flat, model = torch.cat([as_tensor(frozen["before"]), flat, as_tensor(frozen["after"])]), frozen
        state = {segment.name: segment.shaped(flat) for segment in self.parameters + self.statistics}
        state |= self._counter_values(model) | merged(self.module, state)
        for name, module in self.module.named_modules():
            if isinstance(module, TapConv):
                key = f"{name}.weight"
                state[key] = module.stock_weight(state[key], state.get(f"{name}.dormant"), initial[key].to(self.dtype))
        # A tensor that the model holds under two names is in the flat vector once.
        first_name = {id(tensor): name for name, tensor in (self.tensors | self.counters).items()}
        held = self.module.state_dict(keep_vars=True)
        return {key: state[first_name[id(held[key])]].clone(memory_format=torch.contiguous_format) for key in initial}

    def _is_a_heads(self, name: str) -> bool:
        return any(name.startswith(f"{head}.") or name.rpartition(".")[0] == head for head in self.head_names)

    def _counter_arrays(self) -> dict[str, np.ndarray]:
        values = [value.reshape(-1).long() for value in self.counters.values()]
        return {"counters": torch.cat(values).cpu().numpy()} if values else {}

    def _load_counters(self, model: Mapping[str, np.ndarray | Tensor]) -> None:
        for name, value in self._counter_values(model).items():
            self.counters[name].copy_(value, non_blocking=True)

    def _counter_values(self, model: Mapping[str, np.ndarray | Tensor]) -> dict[str, Tensor]:
        if "counters" not in model:
            return {}
        values = as_tensor(model["counters"]).split([counter.numel() for counter in self.counters.values()])
        pairs = zip(self.counters.items(), values, strict=True)
        return {name: value.view(counter.shape).to(counter.dtype) for (name, counter), value in pairs}


def as_tensor(array: np.ndarray | Tensor) -> Tensor:
    """torch does not take read-only memory."""
    if isinstance(array, Tensor):
        return array
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def fast_path_agrees(module: nn.Module, architecture: Architecture) -> bool:
    """False for a model that the fast path would change or break, say by calling `view` on its maps."""
    architecture.trace(module)  # a model that fails as it is gets its own message
    size = architecture.input_size
    images = torch.randn(2, size, size, 3, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)
    with torch.no_grad():
        expected = module.eval()(images.contiguous())
        try:
            found = Network(copy.deepcopy(module), architecture, fast=True)(images)
        except (RuntimeError, AttributeError, IndexError):
            return False
    return torch.allclose(found, expected, rtol=1e-3, atol=1e-3 * float(expected.abs().max()))
