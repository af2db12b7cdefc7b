"""The stand-in hipBLASLt, through the real bindings."""

import ctypes

import numpy as np
import pytest

from tests.hipsim import control
from tests.hipsim.harness import allocate, download, fails, hip, ok, upload

blas = pytest.importorskip("rocm.bindings.hipblas")
lt = pytest.importorskip("rocm.bindings.hipblaslt")
pytestmark = pytest.mark.toolchain

FLOAT32 = hip.hipDataType.HIP_R_32F
INVALID = "HIPBLAS_STATUS_INVALID_VALUE"


class Linear:
    """relu(x @ w.T + bias) for row-major arrays: column-major, that is D = op(w) x."""

    def __init__(self, allowed_workspace=1 << 20):
        random = np.random.default_rng(0)
        x, w, bias = (random.integers(-9, 9, s).astype(np.float32) for s in ((5, 3), (4, 3), 4))
        self.expected = np.maximum(x @ w.T + bias, 0)
        self.w, self.x, self.y = upload(w), upload(x), allocate(80)
        self.handle = ok(lt.hipblasLtCreate())
        self.layouts = [
            ok(lt.hipblasLtMatrixLayoutCreate(FLOAT32, rows, columns, rows))
            for rows, columns in ((3, 4), (3, 5), (4, 5))
        ]
        compute = blas.hipblasComputeType_t.HIPBLAS_COMPUTE_32F
        self.descriptor = ok(lt.hipblasLtMatmulDescCreate(compute, FLOAT32))
        ok(self.set("TRANSA", ctypes.c_int32(blas.hipblasOperation_t.HIPBLAS_OP_T)))
        ok(
            self.set(
                "EPILOGUE", ctypes.c_uint32(lt.hipblasLtEpilogue_t.HIPBLASLT_EPILOGUE_RELU_BIAS)
            )
        )
        ok(self.set("BIAS_POINTER", ctypes.c_void_p(upload(bias))))
        ok(self.set("BIAS_DATA_TYPE", ctypes.c_int32(FLOAT32)))
        self.result = lt.hipblasLtMatmulHeuristicResult_t()
        self.found = self.search(ctypes.c_uint64(allowed_workspace))

    def set(self, name, value):
        attribute = lt.hipblasLtMatmulDescAttributes_t[f"HIPBLASLT_MATMUL_DESC_{name}"]
        address, size = ctypes.addressof(value), ctypes.sizeof(value)
        return lt.hipblasLtMatmulDescSetAttribute(self.descriptor, attribute, address, size)

    def search(self, limit):
        preference = ok(lt.hipblasLtMatmulPreferenceCreate())
        key = lt.hipblasLtMatmulPreferenceAttributes_t.HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES
        ok(lt.hipblasLtMatmulPreferenceSetAttribute(preference, key, ctypes.addressof(limit), 8))
        problem = self.handle, self.descriptor, *self.layouts, self.layouts[2]
        found = ok(lt.hipblasLtMatmulAlgoGetHeuristic(*problem, preference, 1, self.result))
        ok(lt.hipblasLtMatmulPreferenceDestroy(preference))
        return found

    def multiply(self, workspace_shortfall=0):
        alpha, beta = np.ones(1, np.float32), np.zeros(1, np.float32)
        inputs = self.w, self.layouts[0], self.x, self.layouts[1]
        output, size = (self.y, self.layouts[2]), self.result.workspaceSize - workspace_shortfall
        how = self.result.algo, allocate(size), size, None
        return lt.hipblasLtMatmul(
            self.handle, self.descriptor, alpha, *inputs, beta, *output, *output, *how
        )


def test_product_with_bias_and_relu(arch):
    linear = Linear()
    assert linear.found == 1
    ok(linear.multiply())
    np.testing.assert_array_equal(download(linear.y, (5, 4)), linear.expected)


def test_workspace_is_needed(arch):
    assert Linear(allowed_workspace=0).found == 0
    fails(Linear().multiply(workspace_shortfall=1), INVALID, "workspace is too small")


def test_shapes_must_agree(arch):
    linear = Linear()
    ok(linear.set("TRANSB", ctypes.c_int32(blas.hipblasOperation_t.HIPBLAS_OP_T)))
    fails(linear.multiply(), INVALID, "do not agree")
    fails(lt.hipblasLtMatrixLayoutCreate(FLOAT32, 4, 3, 3), INVALID, "leading dimension")


def test_attribute_size(arch):
    fails(Linear().set("BIAS_POINTER", ctypes.c_int32(0)), INVALID, "takes 8 bytes, not 4")


def test_host_pointer(arch):
    linear = Linear()
    linear.x = np.zeros((5, 3), np.float32)
    fails(linear.multiply(), INVALID, "B must be 60 bytes of device memory")


def test_objects_are_counted_and_calls_can_fail(arch):
    linear, live = Linear(), control.report()["live"]
    control.fail("hipblasLtMatmul")
    fails(linear.multiply(), "HIPBLAS_STATUS_INTERNAL_ERROR")
    ok(lt.hipblasLtMatrixLayoutDestroy(linear.layouts[0]))
    ok(lt.hipblasLtMatmulDescDestroy(linear.descriptor))
    ok(lt.hipblasLtDestroy(linear.handle))
    for kind in ("blaslt_layouts", "blaslt_descriptors", "blaslt_handles"):
        assert control.report()["live"][kind] == live[kind] - 1
