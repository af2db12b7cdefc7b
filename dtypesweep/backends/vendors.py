"""The GPU vendors, one row each. This module imports nothing heavy, so that help is quick."""

from dtypesweep.backends.gpu.rocm_install import preload_cpp_runtime

# A backend's name, to its title, in the order that `auto` tries them. The name is also that of its
# driver's module in backends/gpu, and of its folder in kernels/vendors.
VENDORS = {"rocm": "ROCm", "cuda": "CUDA"}
BACKENDS = (*VENDORS, "cpu")
# A GPU's two sets of kernels: plain float32 arithmetic, or matrix cores.
KERNEL_SETS = ("portable", "matrix")
# The CPU's second set. Its portable one is NumPy.
COMPILED = "compiled"
# Matrix cores only where they should be the faster. Reports call this `matrix` too.
FASTEST = "fastest"


def is_gpu(backend: str | None) -> bool:
    """Takes a backend's name, or a device's label such as `rocm:3`."""
    return str(backend).partition(":")[0] in VENDORS


def prepare_process() -> None:
    """Call this before NumPy is imported."""
    preload_cpp_runtime()
