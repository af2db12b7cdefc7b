"""The matrix instructions, with fragments laid out on the host from AMD's formulas."""

import ctypes

import numpy as np
import pytest

from tests.hipsim.harness import KERNEL, download, faults, launch, load, ok, upload

pytestmark = pytest.mark.toolchain

SOURCE = f"""
#if defined(__GFX9__)
enum {{ kInputs = 4, kOutputs = 4 }};
#define MULTIPLY(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0)
#elif defined(__GFX11__)
enum {{ kInputs = 16, kOutputs = 8 }};
#define MULTIPLY __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32
#else
enum {{ kInputs = 8, kOutputs = 8 }};
#define MULTIPLY __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12
#endif
typedef short Input __attribute__((ext_vector_type(kInputs)));
typedef float Output __attribute__((ext_vector_type(kOutputs)));

{KERNEL} void multiply(const Input* a, const Input* b, Output* c, int active) {{
  int i = threadIdx.x;
  if (i < active) c[i] = MULTIPLY(a[i], b[i], c[i]);
}}
"""

FLOAT16_SOURCE = (
    SOURCE.replace("bf16_1k", "f16").replace("bf16", "f16").replace("short", "_Float16")
)

# For each target: lanes, then the (lane, element) that holds A[i][k] or B[k][i], and D[i][j].
CDNA = 64, lambda i, k: (16 * (k // 4) + i, k % 4), lambda i, j: (16 * (i // 4) + j, i % 4)
RDNA3 = 32, lambda i, k: (i, k), lambda i, j: (16 * (i % 2) + j, i // 2)
RDNA4 = 32, lambda i, k: (16 * (k // 8) + i, k % 8), lambda i, j: (16 * (i // 8) + j, i % 8)
LAYOUTS = {"gfx90a": CDNA, "gfx942": CDNA, "gfx1100": RDNA3, "gfx1201": RDNA4}


def fragments(matrices, place, wave_size):
    """One matrix for each wave. A layout that fills only 16 lanes is repeated in the rest."""
    lanes, elements = place(*np.indices((16, 16)))
    result = np.zeros((len(matrices), lanes.max() + 1, elements.max() + 1), matrices.dtype)
    result[:, lanes, elements] = matrices
    return np.tile(result, (1, wave_size // result.shape[1], 1))


def bfloat16(values):
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def operands(arch):
    wave_size, inputs, outputs = LAYOUTS[arch]
    a, b, c = np.random.default_rng(0).integers(-50, 50, (3, 2, 16, 16)).astype(np.float32)
    return (
        fragments(bfloat16(a), inputs, wave_size),
        fragments(bfloat16(b).transpose(0, 2, 1), inputs, wave_size),
        fragments(c, outputs, wave_size),
        fragments(a @ b + c, outputs, wave_size),
    )


def multiply(arch, a, b, result, idle_lanes=0, source=SOURCE):
    threads = 2 * LAYOUTS[arch][0]
    function, active = load(source, arch, "multiply"), ctypes.c_int(threads - idle_lanes)
    return launch(function, 1, threads, upload(a), upload(b), result, active)


@pytest.mark.parametrize("arch", LAYOUTS)
def test_product(arch):
    a, b, c, expected = operands(arch)
    result = upload(c)
    ok(multiply(arch, a, b, result))
    np.testing.assert_array_equal(download(result, c.shape), expected)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "gfx1201"])
def test_float16_keeps_its_subnormals_and_its_largest(arch):
    wave_size, inputs, outputs = LAYOUTS[arch]
    a = np.random.default_rng(0).integers(0, 0x7C00, (2, 16, 16), np.uint16)
    a[:, 0, :4] = 1, 0x83FF, 0x0400, 0xFBFF
    b = np.tile(np.roll(np.eye(16, dtype=np.float16), 3, axis=1) * -2, (2, 1, 1))
    expected = fragments(a.view(np.float16).astype("f4") @ b.astype("f4"), outputs, wave_size)
    result = upload(np.zeros_like(expected))
    left, right = (fragments(each, inputs, wave_size) for each in (a, b.transpose(0, 2, 1)))
    ok(multiply(arch, left, right, result, source=FLOAT16_SOURCE))
    np.testing.assert_array_equal(download(result, expected.shape), expected)


@pytest.mark.parametrize("arch", LAYOUTS)
def test_needs_a_full_wave(arch):
    a, b, c, _ = operands(arch)
    faults(multiply(arch, a, b, upload(c), idle_lanes=1), "hipErrorLaunchFailure", "every lane")


@pytest.mark.parametrize(("arch", "operand"), [("gfx1100", 0), ("gfx1100", 1)])
def test_half_waves_must_agree(arch, operand):
    a, b, c, _ = operands(arch)
    (a, b)[operand][1, 31, 15] ^= 1
    faults(multiply(arch, a, b, upload(c)), "hipErrorLaunchFailure", "the same A and B")
