"""The rules for devices, memory, modules, launches and events."""

import ctypes
import os

import numpy as np
import pytest

from tests.hipsim import control
from tests.hipsim.harness import (
    KERNEL,
    ON_DEVICE,
    TO_DEVICE,
    TO_HOST,
    Arguments,
    allocate,
    compile_source,
    download,
    fails,
    hip,
    launch,
    load,
    ok,
    upload,
)

pytestmark = pytest.mark.toolchain

SOURCE = f"""
{KERNEL} __launch_bounds__(256) void bounded(int* out) {{
  __shared__ volatile int slots[256];
  slots[threadIdx.x] = 1;
  *out = slots[threadIdx.x];
}}
"""


def configure(**settings):
    os.environ.update(settings)
    control.reset()


def test_several_devices(arch):
    configure(HIPSIM_DEVICES="gfx1100:integrated,gfx942")
    assert ok(hip.hipGetDeviceCount()) == 2
    first, second = (ok(hip.hipGetDeviceProperties(index)) for index in range(2))
    assert (first.gcnArchName, first.warpSize, first.integrated) == ("gfx1100", 32, 1)
    assert (second.gcnArchName, second.warpSize) == ("gfx942:sramecc+:xnack-", 64)
    assert (second.name, second.integrated) == ("gfx942 simulator", 0)
    assert (second.multiProcessorCount, second.l2CacheSize) == (4, 256 << 10)
    fails(hip.hipSetDevice(2), "hipErrorInvalidDevice")
    ok(hip.hipSetDevice(1))
    function = load(SOURCE, "gfx942", "bounded")
    ok(hip.hipSetDevice(0))
    fails(launch(function, 1, 1, 0), "hipErrorInvalidDevice", "another device")


def test_no_device(arch):
    configure(HIPSIM_DEVICES="none")
    assert hip.hipGetDeviceCount() == (hip.hipError_t.hipErrorNoDevice, 0)
    fails(hip.hipInit(0), "hipErrorNoDevice")


def test_out_of_memory(arch):
    available, total = ok(hip.hipMemGetInfo())
    configure(HIPSIM_MEMORY=str(total - available + 1000))
    first = allocate(600)
    assert ok(hip.hipMemGetInfo())[0] == 400
    fails(hip.hipMalloc(401), "hipErrorOutOfMemory")
    ok(hip.hipFree(first))
    allocate(1000)


def test_allocations_are_poisoned(arch):
    assert np.isnan(download(allocate(400), 100)).all()


def test_copies_and_fills_at_interior_pointers(arch):
    buffer = upload(np.arange(8, dtype=np.uint8))
    ok(hip.hipMemcpyAsync(buffer + 5, buffer + 1, 3, ON_DEVICE, None))
    ok(hip.hipMemsetAsync(buffer + 2, 9, 2, None))
    assert list(download(buffer + 1, 7, np.uint8)) == [1, 9, 9, 4, 1, 2, 3]


def test_bad_copies_and_fills(arch):
    buffer, host = allocate(8), np.zeros(16, np.uint8)
    for result in (
        hip.hipMemcpyAsync(buffer + 1, host, 8, TO_DEVICE, None),
        hip.hipMemcpyAsync(host, buffer - 1, 2, TO_HOST, None),
        hip.hipMemcpyAsync(host, buffer, 8, TO_DEVICE, None),
        hip.hipMemcpyAsync(allocate(8), buffer, 8, TO_HOST, None),
        hip.hipMemcpyAsync(buffer + 1, buffer, 4, ON_DEVICE, None),
        hip.hipMemsetAsync(buffer, 0, 9, None),
    ):
        fails(result, "hipErrorInvalidValue")


def test_bad_frees(arch):
    buffer = allocate(64)
    fails(hip.hipFree(buffer + 16), "hipErrorInvalidValue", "offset 16 of a live")
    ok(hip.hipFree(buffer))
    fails(hip.hipFree(buffer), "hipErrorInvalidValue", "freed allocation")
    fails(hip.hipMemsetAsync(buffer, 0, 1, None), "hipErrorInvalidValue", "freed allocation")


@pytest.mark.parametrize(
    ("target", "result"),
    [
        ("gfx942:sramecc+:xnack-", "hipSuccess"),
        ("gfx942:xnack+", "hipErrorNoBinaryForGpu"),
        ("gfx90a", "hipErrorNoBinaryForGpu"),
    ],
)
def test_code_object_must_suit_the_device(arch, target, result):
    assert hip.hipModuleLoadData(compile_source(SOURCE, target)[0])[0].name == result


def test_bad_modules_and_functions(arch):
    fails(hip.hipModuleLoadData(b"not a code object"), "hipErrorInvalidImage")
    module = ok(hip.hipModuleLoadData(compile_source(SOURCE, arch)[0]))
    fails(hip.hipModuleGetFunction(module, b"absent"), "hipErrorNotFound")
    function = ok(hip.hipModuleGetFunction(module, b"bounded"))
    ok(hip.hipModuleUnload(module))
    fails(launch(function, 1, 1, allocate(4)), "hipErrorInvalidHandle")
    fails(hip.hipModuleUnload(module), "hipErrorInvalidHandle")


def test_compile_log_is_the_real_one(arch):
    _, log = compile_source(SOURCE, arch, "-Rpass-analysis=kernel-resource-usage")
    assert "LDS Size [bytes/block]: 1024" in log


@pytest.mark.parametrize(
    ("grid", "block", "error", "complaint"),
    [
        (0, 1, "hipErrorInvalidValue", "zero"),
        (1, (1, 0, 1), "hipErrorInvalidValue", "zero"),
        (1, (33, 32, 1), "hipErrorInvalidValue", "1024"),
        (1, 257, "hipErrorLaunchFailure", "launch bound"),
        ((1, 65536, 1), 1, "hipErrorInvalidValue", "too large"),
        ((1, 1, 65536), 1, "hipErrorInvalidValue", "too large"),
        (2**24, 256, "hipErrorInvalidConfiguration", "2^32"),
    ],
)
def test_launch_limits(arch, grid, block, error, complaint):
    fails(launch(load(SOURCE, arch, "bounded"), grid, block, allocate(4)), error, complaint)


def test_shared_memory_limit(arch):
    function, arguments = load(SOURCE, arch, "bounded"), Arguments([allocate(4)])

    def with_shared(size):
        shape = 1, 1, 1, 256, 1, 1
        return hip.hipModuleLaunchKernel(function, *shape, size, None, arguments.address, None)

    ok(with_shared(65536 - 1024))
    fails(with_shared(65536 - 1023), "hipErrorInvalidValue", "64 KiB")


def test_missing_arguments(arch):
    start = load(SOURCE, arch, "bounded"), 1, 1, 1, 1, 1, 1, 0, None
    fails(hip.hipModuleLaunchKernel(*start, None, None), "hipErrorInvalidValue", "kernelParams")
    short = (ctypes.c_int(0),)
    fails(hip.hipModuleLaunchKernel(*start, None, short), "hipErrorInvalidValue", "shorter")


def test_events_give_no_time(arch):
    stream = ok(hip.hipStreamCreateWithFlags(1))
    start, stop = ok(hip.hipEventCreate()), ok(hip.hipEventCreate())
    ok(hip.hipEventRecord(start, stream))
    ok(launch(load(SOURCE, arch, "bounded"), 1000, 256, allocate(4), stream=stream))
    fails(hip.hipEventElapsedTime(start, stop), "hipErrorInvalidHandle", "never recorded")
    ok(hip.hipEventRecord(stop, stream))
    ok(hip.hipEventSynchronize(stop))
    assert ok(hip.hipEventElapsedTime(start, stop)) == 0
    ok(hip.hipStreamDestroy(stream))
    fails(hip.hipEventRecord(stop, stream), "hipErrorInvalidHandle", "stream does not exist")


def test_injection_hits_only_the_nth_call(arch):
    control.fail("hipMalloc", 2, code=2)
    names = [hip.hipMalloc(4)[0].name for _ in range(3)]
    assert names == ["hipSuccess", "hipErrorOutOfMemory", "hipSuccess"]
    control.fail("*", 2)
    ok(hip.hipInit(0))
    fails(hip.hipEventCreate(), "hipErrorUnknown")
    assert control.report()["injected"] == {"hipMalloc": 1, "hipEventCreate": 1}


def test_failed_release_is_not_a_leak(arch):
    before = control.leaks()
    buffer, event = allocate(4), ok(hip.hipEventCreate())
    assert control.leaks() != before
    control.fail("*", 0)
    fails(hip.hipFree(buffer), "hipErrorUnknown")
    fails(hip.hipEventDestroy(event), "hipErrorUnknown")
    assert control.leaks() == before
