"""Sums of models where float32 products are rounded to TF32, as on a GPU under NVIDIA's containers."""

import subprocess
import sys

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fedflower.client.resident_mixing import mix
from fedflower.launch import checkup
from tests.support.real_flower import environment


class Tf32(TorchDispatchMode):
    """The factors of a float32 product keep 10 of their 23 bits."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten.mm.default and arguments[0].dtype == torch.float32:
            arguments = [((each.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for each in arguments]
        return operator(*arguments, **(options or {}))


def test_mixing_is_exact_where_products_are_rounded():
    stored, mixed = np.random.default_rng(0).normal(size=(6, 101)).astype(np.float32), torch.empty(2, 101)
    rows = np.array([[0, 1, 2], [5, 1, 4]])
    with Tf32():
        assert abs(float(torch.full((1, 3), 1 / 3) @ torch.ones(3, 1)) - 0.99976) < 1e-5
        mix({range(6): torch.from_numpy(stored)}, [(row, np.full(3, 1 / 3)) for row in rows], mixed)
    np.testing.assert_allclose(mixed, stored.astype(float)[rows].mean(axis=1), atol=2e-7)


def test_doctor_finds_rounded_products(monkeypatch):
    monkeypatch.setattr(checkup, "set_up_process", lambda config: None)
    assert checkup._precision("cpu").passed
    with Tf32():
        finding = checkup._precision("cpu")
    assert finding.passed is False
    assert "by 0 in mixing, and by 0.0002 in a float32 product" in finding.text


PROGRAM = """
import os, torch
from fedflower.config import Config
from fedflower.training.device import set_up_process

print(torch.backends.cuda.matmul.allow_tf32)
set_up_process(Config())
print(torch.backends.cuda.matmul.allow_tf32, {"NVIDIA_TF32_OVERRIDE", "DNNL_DEFAULT_FPMATH_MODE"} & os.environ.keys())
"""


def test_the_environment_cannot_lower_the_precision():
    lowered = environment(TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1, NVIDIA_TF32_OVERRIDE=1, DNNL_DEFAULT_FPMATH_MODE="BF16")
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], env=lowered).split() == [
        b"True",
        b"False",
        b"set()",
    ]
