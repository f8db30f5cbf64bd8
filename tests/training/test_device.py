import os

import pytest
import torch

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.training import device

TOO_OLD = (
    "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver by "
    "downloading and installing a new version from the URL: http://www.nvidia.com/Download/index.aspx"
)


def fake_cuda(monkeypatch, count, error=None):
    def start(*_):
        if error:
            raise RuntimeError(error)
        return "Some GPU"

    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0 and not error)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "init", start)
    monkeypatch.setattr(torch.cuda, "get_device_name", start)


def test_with_an_old_driver_the_cpu_is_used_and_the_cause_is_told(monkeypatch):
    fake_cuda(monkeypatch, 1, TOO_OLD)
    assert device.gpu_names() == []
    assert "too old (found version 11040). Update the NVIDIA driver" in device.why_no_gpu()
    assert [device.training_device(Config(device=name)).type for name in ("cpu", "auto")] == ["cpu", "cpu"]
    with pytest.raises(InputError, match=r"too old.*Set device = auto or cpu"):
        device.training_device(Config(device="cuda"))


@pytest.mark.parametrize("count", [0, 2])
def test_there_is_nothing_to_explain_with_a_working_gpu_or_none(monkeypatch, count):
    fake_cuda(monkeypatch, count)
    assert (device.gpu_names(), device.why_no_gpu()) == (["Some GPU"] * count, "")


def test_only_setting_the_process_up_changes_it(monkeypatch):
    fake_cuda(monkeypatch, 1)
    threads = []
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)

    def state():
        return dict(os.environ), torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32

    config = Config(device="auto", threads=3)
    assert device.training_device(config).type == "cuda"
    assert state() == ({}, False, True)
    device.set_up_process(config)
    assert state() == ({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}, True, False)
    device.set_up_process(config, threads=1)
    assert threads == [3, 1]
