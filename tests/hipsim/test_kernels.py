"""Correct kernels give correct results."""

import ctypes

import numpy as np
import pytest

from tests.hipsim.harness import KERNEL, allocate, download, hip, launch, load, ok, upload
from tests.hipsim.launcher import HIPRTC_ARCHES

pytestmark = pytest.mark.toolchain

REDUCTION = f"""
template <int kWave, bool kBarrier> __device__ void sum_row(const float* x, float* y, int n) {{
  __shared__ float partial[8];
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) sum += x[blockIdx.x * n + i];
  for (int step = kWave / 2; step; step /= 2) sum += __shfl_xor(sum, step);
  if (threadIdx.x % kWave == 0) partial[threadIdx.x / kWave] = sum;
  if (kBarrier) __syncthreads();
  if (threadIdx.x) return;
  for (int wave = 1; wave < blockDim.x / kWave; wave++) sum += partial[wave];
  y[blockIdx.x] = sum;
}}
{KERNEL} void right(const float* x, float* y, int n) {{ sum_row<warpSize, true>(x, y, n); }}
{KERNEL} void no_barrier(const float* x, float* y, int n) {{ sum_row<warpSize, false>(x, y, n); }}
{KERNEL} void wave_64(const float* x, float* y, int n) {{ sum_row<64, true>(x, y, n); }}
"""


def reduces_correctly(arch, name):
    x = np.random.default_rng(0).integers(1, 100, (3, 1000)).astype(np.float32)
    y = allocate(12)
    ok(launch(load(REDUCTION, arch, name), 3, 256, upload(x), y, ctypes.c_int(1000)))
    return np.array_equal(download(y, 3), x.sum(axis=1))


@pytest.mark.parametrize("arch", HIPRTC_ARCHES)
def test_reduction(arch):
    assert reduces_correctly(arch, "right")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_dropped_barrier_shows(arch):
    assert not reduces_correctly(arch, "no_barrier")


@pytest.mark.parametrize(("arch", "correct"), [("gfx942", True), ("gfx1100", False)])
def test_wrong_wave_width_shows(arch, correct):
    assert reduces_correctly(arch, "wave_64") == correct


SOURCE = """
struct Mixed { char tag; double scale; const int* table; short pair[2]; };
__constant__ int kSquares[4] = {0, 1, 4, 9};

KERNEL void arguments(unsigned char small, Mixed mixed, long long big, bool flag, double* out) {
  out[threadIdx.x] = small + mixed.tag + mixed.scale * mixed.table[threadIdx.x] + big + flag +
                     mixed.pair[threadIdx.x % 2] + kSquares[threadIdx.x];
}

KERNEL void indices(int* out) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  int index = block * blockDim.x * blockDim.y * blockDim.z + thread;
  out[index] = index + gridDim.z;
}

__device__ __noinline__ int pick(const int* values, int index) {
  return __shfl_xor(values[index], 1);
}

KERNEL void private_array(int* out) {
  int values[100];
  for (int i = 0; i < 100; i++) values[i] = i * threadIdx.x;
  out[threadIdx.x] = pick(values, threadIdx.x);
}

__device__ inline void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// Each half of the wave passes values round for its own number of steps; then the halves swap.
KERNEL void uneven_halves(const int* steps, int* out) {
  __shared__ int ring[64];
  int lane = threadIdx.x, value = lane;
  for (int step = 0; step < steps[lane / 32]; step++) {
    ring[lane] = value;
    sync_wave();
    value = ring[lane / 32 * 32 + (lane + 1) % 32];
    sync_wave();
  }
  out[lane] = __shfl_xor(value, 32);
}

// The upper half skips the end of each iteration, and must wait there for the lower.
KERNEL void branch_in_loop(int steps, double* out) {
  double value = threadIdx.x;
#pragma nounroll
  for (int step = 0; step < steps; step++) {
    value += __shfl_xor(value, 32);
    if (threadIdx.x < 32) value += __shfl_xor(value, 1);
  }
  out[threadIdx.x] = value;
}

KERNEL void floats(const float* in, float* out) {
  float x = __builtin_nontemporal_load(in + threadIdx.x);
  float results[] = {expf(x), exp2f(x), logf(x), log1pf(x), sqrtf(x), rsqrtf(x), rintf(x),
                     truncf(x), sinf(x), cosf(x), __builtin_amdgcn_exp2f(x),
                     __builtin_amdgcn_rcpf(x)};
  for (int i = 0; i < 12; i++) out[i * blockDim.x + threadIdx.x] = results[i];
}

KERNEL void doubles(const double* in, double* out) {
  double x = in[threadIdx.x];
  double results[] = {exp(x), log(x), pow(x, -0.3), sin(x), cos(x), trunc(x), 3 / x};
  for (int i = 0; i < 7; i++) out[i * blockDim.x + threadIdx.x] = results[i];
}

KERNEL void exact(const float* in, float* out) {
  float a = in[threadIdx.x], b = in[threadIdx.x + blockDim.x];
  float results[] = {a * b - 1, a * 0x1p-140f, a / b, (float)(_Float16)(a * 0x1p-16f),
                     (float)((long long)(a * 0x1p40f) + 12345)};
  for (int i = 0; i < 5; i++) out[i * blockDim.x + threadIdx.x] = results[i];
}

KERNEL void permute(const unsigned* in, unsigned* out) {
  out[threadIdx.x] = __builtin_amdgcn_perm(in[0], in[1], in[2 + threadIdx.x]);
}

// What the compiler folds these to is its own account of the instruction.
KERNEL void permute_folded(unsigned* out) {
  out[0] = __builtin_amdgcn_perm(0x7766d544u, 0xb3221100u, 0x00070403u);
  out[1] = __builtin_amdgcn_perm(0x7766d544u, 0xb3221100u, 0x0b0a0908u);
  out[2] = __builtin_amdgcn_perm(0x7766d544u, 0xb3221100u, 0xff0d0c05u);
}
""".replace("KERNEL", KERNEL)


class Mixed(ctypes.Structure):
    _fields_ = (
        ("tag", ctypes.c_int8),
        ("scale", ctypes.c_double),
        ("table", ctypes.c_void_p),
        ("pair", ctypes.c_short * 2),
    )


@pytest.mark.parametrize("through_extra", [False, True])
def test_arguments(arch, through_extra):
    table, out = np.array([5, 6, 7, 8], np.int32), allocate(32)
    mixed = Mixed(3, 0.5, upload(table), (10, 20))
    values = (ctypes.c_uint8(200), mixed, ctypes.c_int64(2**40), ctypes.c_bool(True), out)
    function = load(SOURCE, arch, "arguments")
    if through_extra:
        ok(hip.hipModuleLaunchKernel(function, 1, 1, 1, 4, 1, 1, 0, None, None, values))
    else:
        ok(launch(function, 1, 4, *values))
    expected = 204 + 2**40 + table / 2 + [10, 20, 10, 20] + [0, 1, 4, 9]
    np.testing.assert_array_equal(download(out, 4, np.float64), expected)


def test_three_dimensions(arch):
    out = allocate(4 * 24 * 105)
    ok(launch(load(SOURCE, arch, "indices"), (2, 3, 4), (7, 5, 3), out))
    np.testing.assert_array_equal(download(out, 24 * 105, np.int32), np.arange(24 * 105) + 4)


def test_private_array_and_a_call(arch):
    out = allocate(256)
    ok(launch(load(SOURCE, arch, "private_array"), 1, 64, out))
    np.testing.assert_array_equal(download(out, 64, np.int32), (np.arange(64) ^ 1) ** 2)


@pytest.mark.parametrize("steps", [(1, 6), (5, 0)])
def test_halves_of_a_wave_reconverge_after_a_loop(arch, steps):
    out = allocate(256)
    ok(launch(load(SOURCE, arch, "uneven_halves"), 1, 64, upload(np.int32(steps)), out))
    low, high = np.roll(np.arange(32), -steps[0]), np.roll(np.arange(32, 64), -steps[1])
    np.testing.assert_array_equal(download(out, 64, np.int32), [*high, *low])


def test_lanes_reconverge_within_a_loop(arch):
    out, lanes = allocate(512), np.arange(64)
    ok(launch(load(SOURCE, arch, "branch_in_loop"), 1, 64, ctypes.c_int(3), out))
    expected = lanes.astype(np.float64)
    for _ in range(3):
        expected += expected[lanes ^ 32]
        expected += expected[lanes ^ 1] * (lanes < 32)
    np.testing.assert_array_equal(download(out, 64, np.float64), expected)


def evaluate(arch, name, inputs, outputs):
    count = inputs.shape[-1]
    out = allocate(outputs * count * inputs.itemsize)
    ok(launch(load(SOURCE, arch, name), 1, count, upload(inputs), out))
    return download(out, (outputs, count), inputs.dtype)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_float_functions(arch):
    inputs = np.geomspace(1e-6, 80, 200).astype(np.float32)
    x = inputs.astype(np.float64)
    expected = [np.exp(x), 2**x, np.log(x), np.log1p(x), x**0.5, x**-0.5, np.rint(x)]
    expected += [np.trunc(x), np.sin(x), np.cos(x), 2**x, 1 / x]
    np.testing.assert_allclose(evaluate(arch, "floats", inputs, 12), expected, rtol=3e-7)


def test_double_functions(arch):
    x = np.concatenate([np.geomspace(1e-9, 700, 100), np.geomspace(1e3, 1e307, 100)])
    with np.errstate(over="ignore"):
        expected = [np.exp(x), np.log(x), x**-0.3, np.sin(x), np.cos(x), np.trunc(x), 3 / x]
    np.testing.assert_allclose(evaluate(arch, "doubles", x, 7), expected, rtol=1e-15)


def test_arithmetic_is_unfused_and_keeps_subnormals(arch):
    a, b = inputs = np.random.default_rng(0).uniform(0.5, 2, (2, 256)).astype(np.float32)
    expected = [a * b - 1, a * np.float32(2**-140), a / b, (a / 2**16).astype(np.float16)]
    expected.append(((a * np.float32(2**40)).astype(np.int64) + 12345).astype(np.float32))
    np.testing.assert_array_equal(evaluate(arch, "exact", inputs, 5), expected)


def test_byte_permutation_agrees_with_the_compiler(arch):
    inputs = np.uint32([0x7766D544, 0xB3221100, 0x00070403, 0x0B0A0908, 0xFF0D0C05])
    simulated, folded = allocate(12), allocate(12)
    ok(launch(load(SOURCE, arch, "permute"), 1, 3, upload(inputs), simulated))
    ok(launch(load(SOURCE, arch, "permute_folded"), 1, 1, folded))
    expected = [0x007744B3, 0x00FFFF00, 0xFFFF00D5]
    assert list(download(simulated, 3, np.uint32)) == expected
    assert list(download(folded, 3, np.uint32)) == expected
