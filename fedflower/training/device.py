"""Choose where to compute, and set a process up for quick and repeatable training."""

import ctypes
import os
import platform
import warnings

import torch

from fedflower.base.errors import InputError
from fedflower.config import Config

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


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


def set_up_process(config: Config, threads: int | None = None) -> None:
    """Set this process's threads (`config.threads` unless given), its allocator and CUDA's determinism.

    These settings are process-wide, so whoever owns the process calls this, before any model runs.
    """
    torch.set_num_threads(threads or config.threads)
    keep_freed_memory()
    set_up_gpu(config)


def set_up_gpu(config: Config) -> None:
    """Full float32 and repeatable convolutions, for the whole process. A score must not depend on who computes it."""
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
