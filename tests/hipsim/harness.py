"""Short forms of hip-python's calls, for the simulator's own tests."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytest

from tests.hipsim import control

hip = pytest.importorskip("rocm.bindings.hip")
hiprtc = pytest.importorskip("rocm.bindings.hiprtc")

TO_DEVICE = hip.hipMemcpyKind.hipMemcpyHostToDevice
TO_HOST = hip.hipMemcpyKind.hipMemcpyDeviceToHost
ON_DEVICE = hip.hipMemcpyKind.hipMemcpyDeviceToDevice
KERNEL = 'extern "C" __global__'


def ok(result: tuple[Any, ...]) -> Any:
    status, *values = result
    assert int(status) == 0, f"{status!r}: {control.report()['complaint']}"
    return values[0] if len(values) == 1 else values


def fails(result: tuple[Any, ...], error: str, complaint: str = "") -> None:
    said = control.report()["complaint"]
    assert result[0].name == error, f"{result[0]!r}: {said}"
    assert complaint in said, said


@functools.cache
def compile_source(source: str, target: str, *extra_options: str) -> tuple[bytes, str]:
    """Returns the code object and the log."""
    flags = (f"--offload-arch={target}", "-O3", "-std=c++17", "-ffp-contract=off", *extra_options)
    program = ok(hiprtc.hiprtcCreateProgram(source.encode(), b"test.hip", 0, [], []))
    (status,) = hiprtc.hiprtcCompileProgram(program, len(flags), [f.encode() for f in flags])
    log = bytearray(ok(hiprtc.hiprtcGetProgramLogSize(program)) + 1)
    ok(hiprtc.hiprtcGetProgramLog(program, log))
    assert int(status) == 0, log.decode()
    code = bytearray(ok(hiprtc.hiprtcGetCodeSize(program)))
    ok(hiprtc.hiprtcGetCode(program, code))
    ok(hiprtc.hiprtcDestroyProgram(program.createRef()))
    return bytes(code), log.decode()


def load(source: str, arch: str, name: str) -> Any:
    module = ok(hip.hipModuleLoadData(compile_source(source, arch)[0]))
    return ok(hip.hipModuleGetFunction(module, name.encode()))


def allocate(size: int) -> int:
    return int(ok(hip.hipMalloc(size)))


def upload(array: np.ndarray) -> int:
    pointer = allocate(array.nbytes)
    ok(hip.hipMemcpyAsync(pointer, np.ascontiguousarray(array), array.nbytes, TO_DEVICE, None))
    return pointer


def download(pointer: int, shape: int | tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    array = np.zeros(shape, dtype)
    ok(hip.hipMemcpyAsync(array, pointer, array.nbytes, TO_HOST, None))
    return array


class Arguments:
    """A `kernelParams` array that keeps its values alive. A bare int is a device pointer."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = [ctypes.c_void_p(v) if isinstance(v, int) else v for v in values]
        self._array = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, self.values))
        self.address = ctypes.addressof(self._array)


def launch(function: Any, grid: Any, block: Any, *values: Any, stream: Any = None) -> Any:
    """A size is a number or three."""
    sizes = [(size, 1, 1) if isinstance(size, int) else size for size in (grid, block)]
    arguments = Arguments(values)
    return hip.hipModuleLaunchKernel(
        function, *sizes[0], *sizes[1], 0, stream, arguments.address, None
    )


def faults(launched: tuple[Any, ...], error: str, complaint: str) -> None:
    """Checks that a launch was accepted, and that the next call reports what went wrong in it."""
    ok(launched)
    fails(hip.hipStreamSynchronize(None), error, complaint)
