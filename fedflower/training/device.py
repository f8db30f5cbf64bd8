"""Choose where to compute, and set a process up for quick and repeatable training."""

import ctypes
import os
import platform
import re
import subprocess
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import cuda

from fedflower.base import machine
from fedflower.base.errors import InputError
from fedflower.config import Config

_GPU = torch.device("cuda")
_DRIVERS_GPUS = Path("/proc/driver/nvidia/gpus")
_GPU_FAULT = re.compile(r"CUDA (driver )?error|cuDNN|CU(DNN|BLAS|SOLVER)_STATUS|unable to find an engine")
_OLDEST_FOR_CUDA_12, _OLDEST_FOR_CUDA_13 = (5, 0), (7, 5)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# With these, cuBLAS, cuDNN and oneDNN may round float32 products, whatever PyTorch asks for.
_LOWER_PRECISION = ("NVIDIA_TF32_OVERRIDE", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")


def has_gpu() -> bool:
    """Whether PyTorch can compute on this machine's GPUs. Asking opens no CUDA context."""
    with warnings.catch_warnings(action="ignore"):  # `why_no_gpu` says it once, with the remedy
        return cuda.is_available() and all(map(_has_kernels, range(cuda.device_count())))


def gpu_names() -> list[str]:
    return [cuda.get_device_name(index) for index in range(cuda.device_count())] if has_gpu() else []


def why_no_gpu() -> str:
    """Why this machine's GPU is unused; empty if it can be used, or if there is none."""
    if has_gpu():
        return ""
    if cuda.is_available():
        cause = _lack_of_kernels()
    elif cuda.device_count():  # this also counts those whose driver is too old
        cause = (
            f"{_failure_to_start()}. Update the NVIDIA driver, or install a PyTorch that was built for this driver's "
            "version of CUDA."
        )
    elif "CUDA_VISIBLE_DEVICES" in os.environ or not any(_DRIVERS_GPUS.glob("*")):
        return ""
    elif torch.version.cuda:
        cause = (
            "this process cannot open it. A container or a batch job must ask for it. For a service, "
            "`nvidia-smi` and `nvidia-modprobe -u -c 0` must run as root after each boot."
        )
    else:
        cause = "it was built without CUDA. Install a build with CUDA."
    return f"This machine has a GPU that PyTorch {torch.__version__} cannot use: {cause}"


def _has_kernels(gpu: int) -> bool:
    """Machine code serves the later GPUs of its own generation, and the driver compiles PTX for any later one."""
    built_for = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(cuda.get_arch_list()))
    capability = cuda.get_device_capability(gpu)
    return not built_for or any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in built_for
    )


def _lack_of_kernels() -> str:
    usable = [gpu for gpu in range(cuda.device_count()) if _has_kernels(gpu)]
    gpu = min(set(range(cuda.device_count())) - set(usable))
    major, minor = capability = cuda.get_device_capability(gpu)
    if usable:
        remedy = f"Name only the other GPUs in CUDA_VISIBLE_DEVICES, such as the {cuda.get_device_name(usable[0])}."
    elif capability < _OLDEST_FOR_CUDA_12:
        remedy = "No current build has them."
    elif capability < _OLDEST_FOR_CUDA_13:
        remedy = "Install torch and torchvision from PyTorch's builds for CUDA 12.6 (cu126), which have them."
    else:
        remedy = "Install torch and torchvision from PyTorch's builds for a newer CUDA."
    return f"it has no kernels for the {cuda.get_device_name(gpu)}, of compute capability {major}.{minor}. {remedy}"


def _failure_to_start() -> str:
    try:
        cuda.init()
    except RuntimeError as error:  # `is_available` gives the cause only once, as a warning
        return " ".join(str(error).split()).partition(" Please ")[0].rstrip(".")
    return "CUDA did not start"


def training_device(config: Config) -> torch.device:
    if config.device != "cpu" and has_gpu():
        return _GPU
    if config.device == "cuda":
        raise InputError(
            " ".join(filter(None, ["device = cuda, but PyTorch finds no GPU here.", why_no_gpu()]))
            + " Set device = auto or cpu."
        )
    return torch.device("cpu")


def scoring_device(config: Config) -> torch.device:
    """`device = cuda` binds only the clients. Whoever just runs a model uses a GPU if there is one."""
    return training_device(config if config.device == "cpu" else config.replace(device="auto"))


def free_memory(device: torch.device) -> int:
    """The memory that is free for the process that trains there. On a GPU, asking opens a CUDA context."""
    if device.type == "cpu":
        return machine.available_memory()
    return cuda.mem_get_info()[0] + cuda.memory_reserved() - cuda.memory_allocated()


def free_gpu_memory() -> list[int]:
    """Each GPU's free memory, asked without opening a CUDA context. A mute driver is taken to have all free."""
    gpus = [cuda.get_device_properties(index) for index in range(cuda.device_count())]
    free = {}
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
        for line in subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines():
            uuid, mebibytes = line.split(",")
            free[uuid.removeprefix("GPU-")] = int(mebibytes) * 2**20
    return [min(gpu.total_memory, free.get(str(gpu.uuid), gpu.total_memory)) for gpu in gpus]


def is_gpu_fault(error: BaseException) -> bool:
    """Whether CUDA or one of its libraries has failed. cuDNN finds no engine when it lacks memory."""
    return isinstance(error, RuntimeError) and bool(_GPU_FAULT.search(str(error)))


def has_lost_its_gpu() -> bool:
    """After an illegal access or a failed assertion on a GPU, every further call in the process fails too."""
    try:
        if cuda.is_initialized():
            cuda.synchronize()
    except RuntimeError:
        return True
    return False


def seed_draws(device: torch.device, rng: np.random.Generator) -> None:
    """Start all that torch draws, on the host and on `device`, from `rng`."""
    torch.default_generator.manual_seed(seed := int(rng.integers(2**63)))
    if device.type != "cpu":
        # A GPU's seed has only 64 bits. The place in its stream adds 60, which secret noise needs.
        cuda.default_generators[cuda.current_device()].manual_seed(seed).set_offset(4 * int(rng.integers(2**60)))


def set_up_process(config: Config, threads: int | None = None) -> None:
    """Set this process's threads (`config.threads` unless given), its allocator and CUDA's determinism.

    These settings are process-wide, so whoever owns the process calls this, before any model runs.
    """
    torch.set_num_threads(threads or config.threads)
    keep_freed_memory()
    set_up_gpu(config)


def set_up_gpu(config: Config) -> None:
    """Full float32 and repeatable convolutions, for the whole process. A score must not depend on who computes it."""
    torch.set_float32_matmul_precision("highest")  # NVIDIA's containers lower it, with TORCH_ALLOW_TF32_CUBLAS_OVERRIDE
    for name in _LOWER_PRECISION:
        if os.environ.get(name) != "0":
            os.environ.pop(name, None)
    if config.device != "cpu" and has_gpu():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system after each step, and faulting them in again is slow."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 256 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)
