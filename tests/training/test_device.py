import os

import pytest
import torch

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.training import device
from tests.support import in_process

TOO_OLD = (
    "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver by "
    "downloading and installing a new version from the URL: http://www.nvidia.com/Download/index.aspx"
)
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def fake_cuda(monkeypatch, count, error=None):
    def start(*_):
        if error:
            raise RuntimeError(error)
        return "Some GPU"

    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0 and not error)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "init", start)
    monkeypatch.setattr(torch.cuda, "get_device_name", start)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (9, 0))
    monkeypatch.setattr(device, "_DRIVERS_GPUS", device._DRIVERS_GPUS / "none")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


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


@pytest.mark.parametrize(
    ("capabilities", "built_for", "said"),
    [
        ([(7, 0)], CUDA_13, r"no kernels for the Some GPU, of compute capability 7\.0\. .*CUDA 12\.6 \(cu126\)"),
        ([(6, 0)], CUDA_13, "cu126"),
        ([(3, 7)], CUDA_13, "No current build"),
        ([(12, 0)], CUDA_12, "a newer CUDA"),
        ([(9, 0), (6, 1)], CUDA_13, r"6\.1\. Name only the other GPUs in CUDA_VISIBLE_DEVICES"),
        ([(7, 0), (6, 1)], CUDA_12, ""),
        ([(8, 9), (12, 1)], CUDA_13, ""),
        ([(12, 0)], ["sm_90a", "compute_90"], ""),
        ([(9, 4)], ["gfx942"], ""),
    ],
)
def test_a_gpu_without_kernels_is_not_chosen_and_the_right_build_is_named(monkeypatch, capabilities, built_for, said):
    fake_cuda(monkeypatch, len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    assert device.training_device(Config()).type == ("cpu" if said else "cuda")
    assert bool(device.why_no_gpu()) == bool(said)
    if said:
        with pytest.raises(InputError, match=said):
            device.training_device(Config(device="cuda"))


def test_a_gpu_that_only_the_driver_sees_is_pointed_out_unless_the_user_hid_it(monkeypatch, tmp_path):
    fake_cuda(monkeypatch, 0)
    monkeypatch.setattr(device, "_DRIVERS_GPUS", tmp_path)
    (tmp_path / "0000:01:00.0").mkdir()
    for version, said in (("13.0", "nvidia-modprobe"), (None, "built without CUDA")):
        monkeypatch.setattr(torch.version, "cuda", version)
        assert said in device.why_no_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.why_no_gpu() == ""


def test_devices_that_fall_back_to_their_cpus_say_so_once(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(device, "why_no_gpu", lambda: "Its GPU has no kernels.")
    settings = {"num-clients": 2, "samples-per-client": 20, "num-server-rounds": 1, "report": False}
    in_process.run(tmp_path / "run", settings, devices=[{"state-dir": str(tmp_path / name)} for name in "ab"])
    said = capsys.readouterr()
    assert said.out.count("Training is on the CPU. Its GPU has no kernels.") == 1
    assert "Its GPU has no kernels." in said.err  # the device's own log
