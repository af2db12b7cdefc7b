"""Why a vendor's GPUs cannot be had on this machine, and a cure that can work here."""

import os
import platform
import sys
from pathlib import Path

from dtypesweep.errors import BackendUnavailable

CUDA_EXTRA = "install the `cuda` extra: pip install '.[cuda]'"
_AMD_NODE, _WSL_NODE = Path("/dev/kfd"), Path("/dev/dxg")
_WSL_CURE = (
    "on WSL, install AMD's Windows driver and ROCm for WSL; from ROCm 7.2.1, also install "
    "librocdxg and set HSA_ENABLE_DXG_DETECTION=1"
)


def _is_wsl() -> bool:
    return _WSL_NODE.exists() and not _AMD_NODE.exists()


def _hidden(reason: str, *variables: str) -> BackendUnavailable | None:
    """A list that starts with device 0 cannot hide every GPU. Any other may."""
    values = {name: os.environ.get(name, "0") for name in variables}
    hiding = {name: value for name, value in values.items() if value.split(",")[0].strip() != "0"}
    if not hiding:
        return None
    settings = " and ".join(f"{name}={value!r}" for name, value in hiding.items())
    cure = f"unset {' and '.join(hiding)}, or name a GPU that exists"
    return BackendUnavailable(f"{reason}, as {settings} leaves none visible", cure)


def no_hip_python(error: Exception) -> BackendUnavailable:
    if sys.platform == "win32":
        cure = "it has no wheel for Windows, so run dtypesweep in WSL 2 or on Linux"
    elif (sys.platform, platform.machine()) == ("linux", "x86_64"):
        cure = "pip install 'hip-python>=10,<11'"
    else:
        cure = "it has wheels only for Linux on x86-64, so use such a machine for an AMD GPU"
    return BackendUnavailable(f"hip-python cannot be imported: {error}", cure)


def no_hip_runtime(loader_message: str, library_folder: Path) -> BackendUnavailable:
    if "libstdc++" in loader_message:
        cure = f"put {library_folder} in LD_LIBRARY_PATH"
    elif not loader_message.startswith("libamdhip64.so: cannot open"):
        cure = "repair that install of ROCm, or set ROCM_PATH to another"
    else:
        cure = _WSL_CURE if _is_wsl() else "install ROCm, or set ROCM_PATH to where it is"
    return BackendUnavailable(f"cannot load the HIP runtime: {loader_message}", cure)


def no_amd_device(status: str) -> BackendUnavailable:
    reason = f"no AMD device: {status}"
    # HIP reads CUDA's variable too, when its own is unset.
    hip_variable = f"{'HIP' if 'HIP_VISIBLE_DEVICES' in os.environ else 'CUDA'}_VISIBLE_DEVICES"
    if hidden := _hidden(reason, "ROCR_VISIBLE_DEVICES", hip_variable):
        return hidden
    if _is_wsl():
        return BackendUnavailable(f"{reason}, under WSL", _WSL_CURE)
    if not _AMD_NODE.exists():
        cure = "load the amdgpu driver, or give a container --device /dev/kfd --device /dev/dri"
        return BackendUnavailable(f"{reason}, and there is no /dev/kfd", cure)
    if not os.access(_AMD_NODE, os.R_OK | os.W_OK):
        cure = "join the group that owns it, usually `render`, and log in again"
        return BackendUnavailable(f"{reason}, as you may not open /dev/kfd", cure)
    cure = "check that this ROCm release supports the GPU, and that you may open /dev/dri/render*"
    return BackendUnavailable(reason, cure)


def no_cuda_bindings(error: Exception) -> BackendUnavailable:
    cure = "CUDA needs Linux or Windows" if sys.platform == "darwin" else CUDA_EXTRA
    return BackendUnavailable(f"cuda-bindings cannot be imported: {error}", cure)


def no_nvidia_driver(reason: str) -> BackendUnavailable:
    where = " in Windows, not within WSL" if _is_wsl() else ""
    cure = f"install NVIDIA's driver{where}, and check that nvidia-smi lists the card"
    return BackendUnavailable(reason, cure)


def no_nvidia_device(status: str) -> BackendUnavailable:
    reason = f"no NVIDIA device: {status}"
    return _hidden(reason, "CUDA_VISIBLE_DEVICES") or no_nvidia_driver(reason)
