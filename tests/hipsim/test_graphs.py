"""Stream capture and graphs."""

import ctypes
import os

import numpy as np
import pytest

from tests.hipsim import control
from tests.hipsim.harness import (
    KERNEL,
    ON_DEVICE,
    TO_HOST,
    Arguments,
    allocate,
    download,
    fails,
    faults,
    hip,
    launch,
    load,
    ok,
)

pytestmark = pytest.mark.toolchain

SOURCE = f"{KERNEL} void add(int* out, int amount) {{ *out += amount; }}"


def begin_capture():
    stream = ok(hip.hipStreamCreateWithFlags(1))
    ok(hip.hipStreamBeginCapture(stream, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal))
    return stream


def last_captured_node(stream):
    nodes = ctypes.POINTER(ctypes.c_void_p)()
    *_, count = ok(hip.hipStreamGetCaptureInfo_v2(stream, ctypes.addressof(nodes)))
    assert count == 1
    return nodes[0]


class Captured:
    """Zeroes out[0], adds 5 to it, and copies it to out[1]."""

    def __init__(self, arch):
        self.function, self.out, amount = load(SOURCE, arch, "add"), allocate(8), ctypes.c_int(5)
        self.stream = begin_capture()
        ok(hip.hipMemsetAsync(self.out, 0, 4, self.stream))
        self.fill_node = last_captured_node(self.stream)
        ok(launch(self.function, 1, 1, self.out, amount, stream=self.stream))
        self.kernel_node = last_captured_node(self.stream)
        amount.value = 99
        ok(hip.hipMemcpyAsync(self.out + 4, self.out, 4, ON_DEVICE, self.stream))
        self.graph = ok(hip.hipStreamEndCapture(self.stream))
        self.executable = ok(hip.hipGraphInstantiateWithFlags(self.graph, 0))

    def replay(self):
        ok(hip.hipGraphLaunch(self.executable, self.stream))
        return list(download(self.out, 2, np.int32))

    def set_amount(self, node, amount):
        arguments, params = Arguments([self.out, ctypes.c_int(amount)]), hip.hipKernelNodeParams()
        params.func, params.kernelParams = self.function, arguments.address
        for size in (params.gridDim, params.blockDim):
            size.x = size.y = size.z = 1
        return hip.hipGraphExecKernelNodeSetParams(self.executable, node, params)


def test_capture_defers_work_and_copies_arguments(arch):
    captured = Captured(arch)
    assert list(download(captured.out, 2, np.int32)) == [-1, -1]
    assert captured.replay() == [5, 5]
    ok(captured.set_amount(captured.kernel_node, 8))
    assert captured.replay() == [8, 8]
    assert control.report()["kernels"] == {"add": 2}


def test_only_a_live_kernel_node_can_be_changed(arch):
    captured = Captured(arch)
    fails(captured.set_amount(captured.fill_node, 8), "hipErrorInvalidValue", "not a kernel node")
    ok(hip.hipGraphDestroy(captured.graph))
    fails(captured.set_amount(captured.kernel_node, 8), "hipErrorInvalidValue", "does not exist")
    assert captured.replay() == [5, 5]
    ok(hip.hipGraphExecDestroy(captured.executable))
    fails(hip.hipGraphLaunch(captured.executable, captured.stream), "hipErrorInvalidValue")


def test_get_nodes(arch):
    captured = Captured(arch)
    fails(hip.hipGraphGetNodes(captured.graph), "hipErrorInvalidValue", "uninitialised")
    graph, nodes = ctypes.c_void_p(int(captured.graph)), (ctypes.c_void_p * 5)()
    count = ctypes.c_size_t(5)
    assert control.library().hipGraphGetNodes(graph, nodes, ctypes.byref(count)) == 0
    assert (count.value, *nodes[:2]) == (3, captured.fill_node, captured.kernel_node)


def test_replay_after_free(arch):
    function, out = load(SOURCE, arch, "add"), allocate(4)
    stream = begin_capture()
    ok(launch(function, 1, 1, out, ctypes.c_int(1), stream=stream))
    executable = ok(hip.hipGraphInstantiateWithFlags(ok(hip.hipStreamEndCapture(stream)), 0))
    ok(hip.hipFree(out))
    faults(hip.hipGraphLaunch(executable, stream), "hipErrorIllegalAddress", "freed allocation")


FORBIDDEN = {
    "malloc": lambda stream, buffer: hip.hipMalloc(4),
    "free": lambda stream, buffer: hip.hipFree(buffer),
    "synchronise": lambda stream, buffer: hip.hipStreamSynchronize(stream),
    "default stream": lambda stream, buffer: hip.hipMemsetAsync(buffer, 0, 4, None),
    "download": lambda stream, buffer: hip.hipMemcpyAsync(bytearray(4), buffer, 4, TO_HOST, stream),
}


@pytest.mark.parametrize("call", FORBIDDEN)
def test_forbidden_call_invalidates_the_capture(arch, call):
    buffer, stream, before = allocate(4), begin_capture(), control.report()["live"]["graphs"]
    refused = FORBIDDEN[call](stream, buffer)
    ended = hip.hipStreamEndCapture(stream)
    fails(refused, "hipErrorStreamCaptureUnsupported")
    fails(ended, "hipErrorStreamCaptureInvalidated")
    assert control.report()["live"]["graphs"] == before - 1
    ok(hip.hipFree(buffer))


def test_a_captured_memset_can_be_lost(arch):
    os.environ["HIPSIM_LOSE_MEMSETS"] = "1"
    control.reset()
    captured = Captured(arch)
    first, second = captured.replay(), captured.replay()
    assert second[0] == first[0] + 5
