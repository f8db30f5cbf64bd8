"""Set a process up for quick and repeatable training."""

import ctypes
import os
import platform

import torch

from fedflower.base.errors import InputError
from fedflower.config import Config

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def training_device(config: Config) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if config.device == "cuda":
            raise InputError("device = cuda, but PyTorch finds no GPU here. Set device = auto or cpu.")
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda")


def scoring_device(config: Config) -> torch.device:
    """`device = cuda` binds only the clients. Whoever just runs a model uses a GPU if there is one."""
    return training_device(config if config.device == "cpu" else config.replace(device="auto"))


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system after each step, and faulting them in again is slow."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 256 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)
