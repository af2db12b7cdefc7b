"""Kernels that go wrong give an error that names them, and the process survives."""

import ctypes

import numpy as np
import pytest

from tests.hipsim import control
from tests.hipsim.harness import KERNEL, allocate, download, fails, faults, hip, launch, load, ok

pytestmark = pytest.mark.toolchain

SOURCE = """
KERNEL void copy_one(const int* in, int from, int* out, int to) { out[to] = in[from]; }
KERNEL void divide(int* out, int by) { *out /= by; }

KERNEL void read_shared(int* out, int index) {
  __shared__ int slots[64];
  if (blockIdx.x == 0) slots[threadIdx.x] = threadIdx.x;
  __syncthreads();
  out[blockIdx.x] = slots[index];
}

// Ascending order hides this race: the writer's wave comes first.
KERNEL void broadcast_without_barrier(int* out) {
  __shared__ volatile int slot;
  if (threadIdx.x == 0) slot = 7;
  if (threadIdx.x == blockDim.x - 1) out[blockIdx.x] = slot;
}

KERNEL void exit_before_barrier() {
  if (threadIdx.x < 64) __syncthreads();
}

KERNEL void two_barriers(volatile int* out) {
  if (threadIdx.x < 64) {
    out[0] = 1;
    __syncthreads();
    out[1] = out[0];
  } else {
    __syncthreads();
    out[0] = 2;
  }
}

KERNEL void shuffle_with_exited(int* out) {
  if (threadIdx.x < 32) out[threadIdx.x] = __shfl_xor((int)threadIdx.x, 32);
}

KERNEL void read_clock(long* out) { *out = __builtin_amdgcn_s_memtime(); }
""".replace("KERNEL", KERNEL)


def copy_one(arch, source, source_index, destination, destination_index):
    arguments = source, ctypes.c_int(source_index), destination, ctypes.c_int(destination_index)
    return launch(load(SOURCE, arch, "copy_one"), 1, 1, *arguments)


def test_read_past_the_end(arch):
    buffer = allocate(64)
    ok(copy_one(arch, buffer, 15, buffer, 0))
    ok(hip.hipStreamSynchronize(None))
    where = "thread (0, 0, 0): illegal access at offset 64 of a live allocation of 64 bytes"
    faults(copy_one(arch, buffer, 16, buffer, 0), "hipErrorIllegalAddress", where)
    assert "kernel copy_one" in control.report()["complaint"]


def test_read_before_the_start(arch):
    buffer = allocate(4096)
    faults(copy_one(arch, buffer, -1, buffer, 0), "hipErrorIllegalAddress", "offset -4 of")


def test_write_into_padding(arch):
    buffer = allocate(4)
    ok(hip.hipMemsetAsync(buffer, 0, 4, None))
    faults(copy_one(arch, buffer, 0, buffer, 1), "hipErrorIllegalAddress", "wrote at offset 4")


def test_use_after_free(arch):
    freed = allocate(64)
    ok(hip.hipFree(freed))
    faults(copy_one(arch, freed, 0, allocate(64), 0), "hipErrorIllegalAddress", "freed allocation")


def test_host_pointer(arch):
    host = np.zeros(4, np.int32)
    launched = copy_one(arch, host.ctypes.data, 0, allocate(4), 0)
    faults(launched, "hipErrorIllegalAddress", "argument 0 points at address")


def test_fault_is_sticky_but_memory_can_be_released(arch):
    buffer, before = allocate(64), control.leaks()["allocations"]
    ok(copy_one(arch, 0, 0, buffer, 0))
    fails(hip.hipMalloc(4), "hipErrorIllegalAddress")
    fails(hip.hipFree(buffer), "hipErrorIllegalAddress")
    assert control.report()["live"]["allocations"] == before - 1


def test_division_by_zero(arch):
    launched = launch(load(SOURCE, arch, "divide"), 1, 1, allocate(4), ctypes.c_int(0))
    faults(launched, "hipErrorLaunchFailure", "division by zero")


def test_shared_memory_is_poisoned_for_each_block(arch):
    out = allocate(8)
    ok(launch(load(SOURCE, arch, "read_shared"), 2, 64, out, ctypes.c_int(63)))
    assert list(download(out, 2, np.int32)) == [63, -1]


def test_read_past_a_shared_array(arch):
    launched = launch(load(SOURCE, arch, "read_shared"), 1, 64, allocate(4), ctypes.c_int(64))
    faults(launched, "hipErrorIllegalAddress", "outside a __shared__ array")


def test_odd_blocks_run_in_reverse(arch):
    out = allocate(8)
    ok(launch(load(SOURCE, arch, "broadcast_without_barrier"), 2, 128, out))
    assert list(download(out, 2, np.int32)) == [7, -1]


def test_exit_before_barrier(arch):
    launched = launch(load(SOURCE, arch, "exit_before_barrier"), 1, 128)
    faults(launched, "hipErrorLaunchFailure", "some threads exited")


def test_different_barriers(arch):
    launched = launch(load(SOURCE, arch, "two_barriers"), 1, 128, allocate(8))
    faults(launched, "hipErrorLaunchFailure", "different barriers")


def test_shuffle_from_an_inactive_lane_is_poison(arch):
    out = allocate(128)
    ok(hip.hipMemsetAsync(out, 0, 128, None))
    ok(launch(load(SOURCE, arch, "shuffle_with_exited"), 1, 64, out))
    assert set(download(out, 32, np.int32)) == {-1}


def test_unknown_intrinsic_is_named(arch):
    launched = launch(load(SOURCE, arch, "read_clock"), 1, 1, allocate(8))
    fails(launched, "hipErrorNotSupported", "llvm.amdgcn.s.memtime")
