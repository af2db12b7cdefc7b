"""A second opinion from AMD's own library. The real hipBLASLt has never run these calls."""

import ctypes
from contextlib import ExitStack
from typing import Any, cast

import numpy as np

from dtypesweep.backends.gpu.backend import GpuBackend
from dtypesweep.backends.gpu.layout import DeviceTensor
from dtypesweep.backends.gpu.rocm import RocmDriver, checked
from dtypesweep.backends.gpu.rocm_install import bindings
from dtypesweep.errors import BackendError, BackendUnavailable

_MOST_WORKSPACE_BYTES = 32 << 20
# INVALID_VALUE is what it answers when it was built without kernels for the chip.
_UNSUPPORTED_CHIP = "STATUS_INVALID_VALUE", "STATUS_NOT_SUPPORTED", "STATUS_ARCH_MISMATCH"


def _open_library() -> tuple[Any, Any]:
    try:
        library = bindings("hipblaslt")
    except BackendUnavailable as error:
        raise BackendUnavailable(
            "its bindings are absent: install the `hipblaslt` extra"
        ) from error
    try:
        status, handle = library.hipblasLtCreate()
    except RuntimeError as error:
        raise BackendUnavailable("cannot load libhipblaslt.so") from error
    if int(status):
        raise BackendError(f"hipblasLtCreate failed: {status.name}")
    return library, handle


def _find_algorithm(library: Any, *arguments: object) -> None:
    absence = "it has no float32 algorithm with bias and ReLU for this GPU"
    try:
        found = checked(library, "hipblasLtMatmulAlgoGetHeuristic", *arguments)
    except BackendError as error:
        if str(error).endswith(_UNSUPPORTED_CHIP):
            raise BackendUnavailable(f"{absence}: {error}") from error
        raise
    if not found:
        raise BackendUnavailable(absence)


def linear_bias_relu(
    backend: GpuBackend, x: DeviceTensor, w: DeviceTensor, bias: DeviceTensor, out: DeviceTensor
) -> None:
    """out = relu(x · wᵀ + bias). Read column-major, that is D = relu(Aᵀ B + bias) with A = w."""
    lt, handle = _open_library()
    blas, float32 = bindings("hipblas"), bindings("hip").hipDataType.HIP_R_32F
    with backend.scope(), ExitStack() as owned:
        owned.callback(checked, lt, "hipblasLtDestroy", handle)

        def create(kind: str, *arguments: object) -> Any:
            made = checked(lt, f"hipblasLt{kind}Create", *arguments)
            owned.callback(checked, lt, f"hipblasLt{kind}Destroy", made)
            return made

        def configure(kind: str, target: object, key: object, value: Any) -> None:
            where = ctypes.addressof(value), ctypes.sizeof(value)
            checked(lt, f"hipblasLt{kind}SetAttribute", target, key, *where)

        a, b, d = (create("MatrixLayout", float32, *t.shape[::-1], t.stride) for t in (w, x, out))
        product = create("MatmulDesc", blas.hipblasComputeType_t.HIPBLAS_COMPUTE_32F, float32)
        attributes = {
            "TRANSA": ctypes.c_int32(blas.hipblasOperation_t.HIPBLAS_OP_T),
            "TRANSB": ctypes.c_int32(blas.hipblasOperation_t.HIPBLAS_OP_N),
            "EPILOGUE": ctypes.c_uint32(lt.hipblasLtEpilogue_t.HIPBLASLT_EPILOGUE_RELU_BIAS),
            "BIAS_POINTER": ctypes.c_void_p(bias.address),
            "BIAS_DATA_TYPE": ctypes.c_int32(float32),
        }
        for name, value in attributes.items():
            key = lt.hipblasLtMatmulDescAttributes_t[f"HIPBLASLT_MATMUL_DESC_{name}"]
            configure("MatmulDesc", product, key, value)

        preference = create("MatmulPreference")
        key = lt.hipblasLtMatmulPreferenceAttributes_t.HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES
        configure("MatmulPreference", preference, key, ctypes.c_uint64(_MOST_WORKSPACE_BYTES))
        best = lt.hipblasLtMatmulHeuristicResult_t()
        problem = handle, product, a, b, d, d
        _find_algorithm(lt, *problem, preference, 1, best)

        driver = cast(RocmDriver, backend.runtime.driver)
        workspace = backend.runtime.memory.take(best.workspaceSize), best.workspaceSize
        alpha, beta = np.ones(1, np.float32), np.zeros(1, np.float32)
        operands = alpha, w.address, a, x.address, b, beta, out.address, d, out.address, d
        how = best.algo, *workspace, driver.stream
        checked(lt, "hipblasLtMatmul", handle, product, *operands, *how)
        driver.synchronize()
