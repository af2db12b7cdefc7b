"""Each SKIP names its true cause, and a cure that can work on that machine."""

import sys

import pytest

from dtypesweep.backends.gpu import absence
from dtypesweep.backends.gpu.cuda import CudaDriver
from dtypesweep.errors import BackendError

HIDERS = "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def devices(monkeypatch, tmp_path):
    """An empty stand-in for /dev."""
    for name in HIDERS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(absence, "_AMD_NODE", tmp_path / "kfd")
    monkeypatch.setattr(absence, "_WSL_NODE", tmp_path / "dxg")
    return tmp_path


@pytest.mark.parametrize("name", HIDERS)
@pytest.mark.parametrize("value", ["", "-1", "7"])
def test_hidden_gpus_are_not_blamed_on_the_driver(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    found = absence.no_amd_device("hipErrorNoDevice")
    assert (name in found.reason, found.cure.startswith(f"unset {name}")) == (True, True)
    assert (name in absence.no_nvidia_device("none").cure) == name.startswith("CUDA")


def test_a_variable_that_shows_device_0_is_not_blamed(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0,1")
    assert "amdgpu" in absence.no_amd_device("hipErrorNoDevice").cure


@pytest.mark.parametrize(("allowed", "cure"), [(False, "`render`"), (True, "supports the GPU")])
def test_a_driver_that_is_loaded(monkeypatch, devices, allowed, cure):
    (devices / "kfd").touch()
    monkeypatch.setattr(absence.os, "access", lambda *_: allowed)
    assert cure in absence.no_amd_device("hipErrorNoDevice").cure


def test_wsl(devices):
    (devices / "dxg").touch()
    no_library = absence.no_hip_runtime("libamdhip64.so: cannot open shared object file", devices)
    for found in absence.no_amd_device("hipErrorNoDevice"), no_library:
        assert "librocdxg and set HSA_ENABLE_DXG_DETECTION=1" in found.cure
        assert "amdgpu" not in found.cure
    assert "in Windows" in absence.no_nvidia_device("none").cure


@pytest.mark.parametrize(("system", "cure"), [("win32", "WSL 2"), ("darwin", "only for Linux")])
def test_pip_is_not_suggested_where_there_is_no_wheel(monkeypatch, system, cure):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        found = absence.no_hip_python(ImportError("No module named 'rocm'"))
    assert (cure in found.cure, "pip" in found.cure) == (True, False)


def test_an_old_nvidia_driver_is_named(monkeypatch):
    monkeypatch.setattr(CudaDriver, "_call", lambda self, name: {"cuDriverGetVersion": 12040}[name])
    with pytest.raises(BackendError, match=r"CUDA 12\.4.*driver 580"):
        CudaDriver().versions()
