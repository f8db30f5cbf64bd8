"""A GPU for machines without one: PyTorch's `meta` device, with real numbers behind it.

Within `pretend_gpu()`, fedflower finds a GPU and takes its GPU branches. Each tensor there is a true `meta` tensor, and
a dispatch mode computes its values in memory that the code under test cannot reach. The mode refuses what CUDA refuses,
and notes what CUDA would make slow. It says nothing about kernels, their rounding or their speed. It holds for the
thread that enters it.

    with pretend_gpu() as gpu:
        worker = ...                # on gpu.device, which `training_device` now returns
        gpu.forget()
        worker.train(task)
    gpu.waits, gpu.bytes_up, gpu.bytes_down

`in_process.run` works inside it, and its workers then have the GPU.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fedflower.training import device
from tests.support import ROOT

aten = torch.ops.aten
META, CPU = torch.device("meta"), torch.device("cpu")
COPIES = (aten._to_copy, aten.copy_)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# The host needs their result, or its size.
WAITING = (aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten.bincount)
WAITING += (aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.is_nonzero)


class WrongDeviceError(RuntimeError):
    pass


class PretendGpu(TorchDispatchMode):
    device = META

    def __init__(self):
        super().__init__()
        self.generator = _Generator()
        self.forget()

    def forget(self):
        self.waits = Counter()
        """How often the host waited, by the function of this project that made it."""
        self.bytes_up = self.bytes_down = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        given = [each for each in _leaves(arguments, options) if isinstance(each, Tensor)]
        target = options.get("device")
        if target != META and not any(each.is_meta for each in given):
            return operator(*arguments, **options)
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*arguments, **options)
        self._check(operator, arguments, options, given)
        host_arguments = _mapped(_on_the_host, arguments)
        host_options = {name: _mapped(_on_the_host, value) for name, value in options.items()}
        if operator.overloadpacket in (aten.native_group_norm, aten.native_group_norm_backward):
            # A GPU's kernels know no channels-last.
            host_arguments = _mapped(lambda each: each.contiguous() if torch.is_tensor(each) else each, host_arguments)
        with self.generator.drawing(torch.Tag.nondeterministic_seeded in operator.tags):
            result = operator(*host_arguments, **host_options)
        written = zip(_leaves(host_arguments, host_options), _leaves(arguments, options), strict=True)
        originals = {id(host): original for host, original in written}

        def placed(each):
            if not isinstance(each, Tensor):
                return each
            return originals[id(each)] if id(each) in originals else each if target == CPU else _on_the_gpu(each)

        return _mapped(placed, result)

    def _check(self, operator, arguments, options, given):
        kind, on_the_host = operator.overloadpacket, [each for each in given if not each.is_meta]
        if options.get("generator") is not None:
            raise WrongDeviceError(f"{operator} got a generator of the CPU")
        if kind in COPIES:
            source = given[-1]
            target = given[0].device if kind is aten.copy_ else options.get("device") or source.device
            if target != source.device:
                self._carry(source, options.get("non_blocking") or any(each is True for each in arguments))
        elif kind in INDEXING and arguments[0].is_meta:
            indices = [each for each in arguments[1] if each is not None]
            if any(not each.is_meta and each.ndim for each in arguments[2:3]):
                raise WrongDeviceError(f"{operator} got values on the CPU")
            for index in indices:
                if not index.is_meta:
                    self._carry(index, False)
                elif index.dtype == torch.bool:
                    self._wait()
        elif any(each.ndim for each in on_the_host) or (operator._schema.is_mutable and _is_host(arguments[0])):
            raise WrongDeviceError(f"{operator} got tensors on the GPU and on the CPU")
        elif kind in WAITING:
            self._wait()

    def _carry(self, source, is_queued):
        size = source.numel() * source.element_size()
        self.bytes_down += size * source.is_meta
        self.bytes_up += size * (not source.is_meta)
        if size and (source.is_meta or not is_queued):
            self._wait()

    def _wait(self):
        frame = sys._getframe()
        while frame.f_code.co_filename == __file__ or not _is_ours(Path(frame.f_code.co_filename)):
            frame = frame.f_back
        self.waits[frame.f_code.co_qualname.partition(".<")[0]] += 1


class _Generator:
    """A GPU has a stream of its own. `starts` has each seed and offset that it was given."""

    def __init__(self):
        self.starts, self._stream = [], torch.Generator()

    def manual_seed(self, seed):
        self.starts.append((seed, 0))
        return self.set_offset(0)

    def set_offset(self, offset):
        assert offset % 4 == 0 and 0 <= offset < 2**64
        self.starts[-1] = self.starts[-1][0], offset
        self._stream.manual_seed(hash(self.starts[-1]))
        return self

    @contextmanager
    def drawing(self, is_random):
        if not is_random:
            yield
            return
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._stream.get_state())
            yield
            self._stream.set_state(torch.get_rng_state())


class _KeepingData(TorchFunctionMode):
    """PyTorch drops the numbers that it is given for `meta` before any dispatch, so they go by way of the host."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function in (torch.tensor, torch.as_tensor) and torch.device(options.get("device") or CPU) == META:
            return function(*arguments, **options | {"device": None}).to(META)
        if function is Tensor.new_tensor and arguments[0].is_meta:
            return torch.tensor(arguments[1], dtype=options.get("dtype") or arguments[0].dtype).to(META)
        if function in (Tensor.__getitem__, Tensor.__setitem__) and arguments[0].is_meta:
            index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            index = tuple(torch.tensor(each) if _is_data(each) else each for each in index)
            values = (
                torch.tensor(each, dtype=arguments[0].dtype) if _is_number(each) else each for each in arguments[2:]
            )
            arguments = arguments[0], index, *values
        return function(*arguments, **options)


@contextmanager
def pretend_gpu(free_bytes=16e9):
    gpu = PretendGpu()
    cuda = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_arch_list=lambda: ["sm_90"],
        get_device_capability=lambda index: (9, 0),
        get_device_name=lambda index: "Pretend GPU",
        get_device_properties=lambda index: SimpleNamespace(uuid="pretend", total_memory=int(free_bytes)),
        mem_get_info=lambda: (int(free_bytes),) * 2,
        memory_reserved=int,
        memory_allocated=int,
        default_generators=[gpu.generator],
    )
    with patch.multiple(device, cuda=cuda, _GPU=META), patch.dict("os.environ"), _KeepingData(), gpu:
        yield gpu


def _mapped(function, value):
    """PyTorch's `tree_map` is too slow for every operation."""
    return (
        type(value)([_mapped(function, each) for each in value]) if isinstance(value, list | tuple) else function(value)
    )


def _leaves(arguments, options):
    return [
        leaf for each in (*arguments, *options.values()) for leaf in (each if type(each) in (list, tuple) else [each])
    ]


def _on_the_host(value):
    """A view of the numbers behind a tensor. They live as long as its storage."""
    if isinstance(value, torch.device):
        return CPU
    if not (isinstance(value, Tensor) and value.is_meta):
        return value
    storage = value.untyped_storage()
    if not hasattr(storage, "numbers"):
        assert not storage.nbytes(), "this tensor was made behind the pretend GPU's back"
        storage.numbers = torch.UntypedStorage()
    return torch.empty(0, dtype=value.dtype).set_(storage.numbers, value.storage_offset(), value.shape, value.stride())


def _on_the_gpu(host):
    storage = torch.UntypedStorage(host.untyped_storage().nbytes(), device=META)
    storage.numbers = host.untyped_storage()
    return torch.empty(0, dtype=host.dtype, device=META).set_(storage, host.storage_offset(), host.shape, host.stride())


def _is_host(value):
    return isinstance(value, Tensor) and not value.is_meta


def _is_data(index):
    return isinstance(index, list) or type(index).__name__ == "ndarray"


def _is_number(value):
    return isinstance(value, int | float)


def _is_ours(file):
    return file.is_relative_to(ROOT) and "site-packages" not in file.parts
