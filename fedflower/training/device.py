"""Choose where to compute, and set a process up for quick and repeatable training."""

import ctypes
import os
import platform
import subprocess
import warnings
from contextlib import suppress

import torch

from fedflower.base import machine
from fedflower.base.errors import InputError
from fedflower.config import Config

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# With these, cuBLAS, cuDNN and oneDNN may round float32 products, whatever PyTorch asks for.
_LOWER_PRECISION = ("NVIDIA_TF32_OVERRIDE", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")


def gpu_names() -> list[str]:
    """The GPUs that PyTorch can use. `device_count` alone also counts those whose driver is too old."""
    if not _has_gpu():
        return []
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def why_no_gpu() -> str:
    """Why this machine's GPU is unused; empty if it can be used, or if there is none."""
    if _has_gpu() or not torch.cuda.device_count():
        return ""
    try:
        torch.cuda.init()
    except RuntimeError as error:  # `is_available` gives the cause only once, as a warning
        cause = " ".join(str(error).split()).partition(" Please ")[0].rstrip(".")
    else:
        cause = "CUDA did not start"
    return (
        f"This machine has a GPU that PyTorch {torch.__version__} cannot use: {cause}. "
        "Update the NVIDIA driver, or install a PyTorch that was built for this driver's version of CUDA."
    )


def _has_gpu() -> bool:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization")  # `why_no_gpu` says it once, with the remedy
        return torch.cuda.is_available()


def training_device(config: Config) -> torch.device:
    if config.device != "cpu" and _has_gpu():
        return torch.device("cuda")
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
    if device.type != "cuda":
        return machine.available_memory()
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def room_for_models(device: torch.device) -> int:
    """Bytes in which a worker may keep a round's models. On a CPU there are none, since the page cache has them."""
    return free_memory(device) // 3 if device.type == "cuda" else 0


def free_gpu_memory() -> list[int]:
    """Each GPU's free memory, asked without opening a CUDA context. A mute driver is taken to have all free."""
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    free = {}
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
        for line in subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines():
            uuid, mebibytes = line.split(",")
            free[uuid.removeprefix("GPU-")] = int(mebibytes) * 2**20
    return [min(gpu.total_memory, free.get(str(gpu.uuid), gpu.total_memory)) for gpu in gpus]


def has_lost_its_gpu() -> bool:
    """After an illegal access or a failed assertion on a GPU, every further call in the process fails too."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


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
    if config.device != "cpu" and _has_gpu():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system after each step, and faulting them in again is slow."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 256 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)
