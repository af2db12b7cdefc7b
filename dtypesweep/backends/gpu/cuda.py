"""NVIDIA, through cuda-bindings: the driver API and NVRTC."""

import importlib
import re
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from dtypesweep.arguments import option
from dtypesweep.backends.gpu import absence
from dtypesweep.backends.gpu.cuda_occupancy import occupancy
from dtypesweep.backends.gpu.driver import (
    Device,
    Driver,
    Graph,
    Handle,
    Launch,
    OutOfMemory,
    Resources,
    Target,
    TargetUnknown,
    loaded_libraries,
)
from dtypesweep.errors import BackendError

_OLDEST_DRIVER = 13000
_ABSENT = ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")


def nvidia_target(name: str) -> Target:
    matrix_cores = "mma" if int(name.removeprefix("sm_")) >= 80 else None
    return Target("cuda", name, 32, matrix_cores, most_warps=16, most_batch_tiles=4)


def _bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except (ImportError, OSError) as error:
        raise absence.no_cuda_bindings(error) from error


def _checked(module: Any, name: str, *arguments: object) -> Any:
    """Calls a binding, and returns what it gives besides its status."""
    try:
        status, *values = getattr(module, name)(*arguments)
    except RuntimeError as error:  # a missing library or symbol
        raise BackendError(f"{name} failed: {' '.join(str(error).split())}") from error
    if int(status):
        kind = OutOfMemory if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else BackendError
        raise kind(f"{name} failed: {status.name}")
    return values[0] if len(values) == 1 else values


class CudaDriver(Driver):
    vendor = "cuda"
    trusts_matrix_cores = True
    compiler_cure = "NVRTC comes with the `cuda` extra"

    @staticmethod
    def parse_target(name: str) -> Target | None:
        return nvidia_target(name) if re.fullmatch(r"sm_[0-9]{2,3}", name) else None

    def __init__(self) -> None:
        self._owned = ExitStack()
        self._stream: Handle = None
        self._can_overlap = self._overlapping = False

    @cached_property
    def _cuda(self) -> Any:
        return _bindings("driver")

    def _call(self, name: str, *arguments: object) -> Any:
        return _checked(self._cuda, name, *arguments)

    def _rtc(self, name: str, *arguments: object) -> Any:
        return _checked(_bindings("nvrtc"), name, *arguments)

    def device_count(self) -> int:
        try:
            (status,) = self._cuda.cuInit(0)
        except RuntimeError as error:
            raise absence.no_nvidia_driver("cannot load NVIDIA's driver library") from error
        if int(status) and status.name not in _ABSENT:
            raise BackendError(f"cuInit failed: {status.name}")
        if int(status) or not (count := self._call("cuDeviceGetCount")):
            raise absence.no_nvidia_device(status.name)
        return int(count)

    def device(self, index: int) -> Device:
        device = self._call("cuDeviceGet", index)

        def attribute(name: str) -> int:
            key = getattr(self._cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self._call("cuDeviceGetAttribute", key, device))

        name = self._call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        return Device(
            index,
            name,
            nvidia_target(f"sm_{major}{minor}"),
            bool(attribute("INTEGRATED")),
            int(self._call("cuDeviceTotalMem", device)),
            attribute("L2_CACHE_SIZE"),
            attribute("MULTIPROCESSOR_COUNT"),
        )

    def versions(self) -> dict[str, str]:
        number = self._call("cuDriverGetVersion")
        driver = f"{number // 1000}.{number % 1000 // 10}"
        if number < _OLDEST_DRIVER:
            raise BackendError(
                f"NVIDIA's driver is for CUDA {driver}, and cannot load code from NVRTC 13: "
                f"install driver 580 or later, or use {option('backend', 'cpu')}"
            )
        return {"cuda_driver": driver, "nvrtc": self.compiler().removeprefix("NVRTC ")}

    def library(self) -> str | None:
        return next(map(str, loaded_libraries("libcuda.so")), None)

    def compiler(self) -> str:
        try:
            return "NVRTC {}.{}".format(*self._rtc("nvrtcVersion"))
        except BackendError as error:
            raise BackendError(f"cannot load NVRTC; {absence.CUDA_EXTRA}") from error

    def options(self, target: Target) -> list[str]:
        oldest = min(self._rtc("nvrtcGetSupportedArchs"))
        if int(target.name.removeprefix("sm_")) < oldest:
            raise TargetUnknown(
                f"{target.name} is too old for {self.compiler()}, which needs sm_{oldest} or "
                f"later: use a newer GPU, or {option('backend', 'cpu')}"
            )
        # Hopper's own matrix instructions are only in the target with an `a`.
        arch = "sm_90a" if target.name == "sm_90" else target.name
        # Without the first, NVRTC 13.0 takes a lambda with an `auto` parameter for host code.
        return [
            "-default-device",
            f"-arch={arch}",
            "-std=c++17",
            "--fmad=false",
            "--ptxas-options=-v",
        ]

    def compile(self, source: str, options: list[str]) -> tuple[bytes, str]:
        program = self._rtc("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
        try:
            flags = [flag.encode() for flag in options]
            try:
                self._rtc("nvrtcCompileProgram", program, len(flags), flags)
            except BackendError as error:
                raise BackendError(f"{error}\n{self._log(program)}") from error
            code = bytes(self._rtc("nvrtcGetCUBINSize", program))
            self._rtc("nvrtcGetCUBIN", program, code)
            return code, self._log(program) + self._block_sizes(program)
        finally:
            self._rtc("nvrtcDestroyProgram", program)

    def _log(self, program: Handle) -> str:
        log: bytes = b" " * (self._rtc("nvrtcGetProgramLogSize", program) + 1)
        self._rtc("nvrtcGetProgramLog", program, log)
        return log.decode(errors="replace").rstrip("\0 ")

    def _block_sizes(self, program: Handle) -> str:
        """Gives a line for each kernel's launch bound, which only the PTX states."""
        ptx = bytes(self._rtc("nvrtcGetPTXSize", program))
        self._rtc("nvrtcGetPTX", program, ptx)
        bounds = re.findall(r"\.entry (\w+)\([^{]*\.maxntid (\d+)", ptx.decode())
        return "".join(f"\n{threads} threads in {kernel}." for kernel, threads in bounds)

    def resources(self, log: str) -> list[Resources]:
        def number(label: str, text: str) -> int:
            match = re.search(rf"(\d+) {label}", text)
            return int(match[1]) if match else 0

        found = []
        entries = re.split(r"Compiling entry function '(\w+)' for 'sm_(\d+)", log)[1:]
        for kernel, capability, text in zip(*(entries[i::3] for i in range(3)), strict=True):
            registers, shared = number("registers", text), number("bytes smem", text)
            threads = number(rf"threads in {kernel}\.", log)
            warps = occupancy(int(capability), threads, registers, shared)
            spilled = number("bytes spill stores", text)
            found.append(Resources(kernel, registers, spilled, shared, warps))
        return found

    def open(self, device: Device) -> None:
        handle = self._call("cuDeviceGet", device.index)
        context = self._call("cuDevicePrimaryCtxRetain", handle)
        self._owned.callback(self._call, "cuDevicePrimaryCtxRelease", handle)
        self._call("cuCtxPushCurrent", context)
        self._owned.callback(self._call, "cuCtxPopCurrent")
        flags = self._cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._stream = self._call("cuStreamCreate", flags)
        self._owned.callback(self._call, "cuStreamDestroy", self._stream)
        self._can_overlap = int(device.target.name.removeprefix("sm_")) >= 90

    def close(self) -> None:
        self._owned.close()

    def free_bytes(self) -> int:
        return int(self._call("cuMemGetInfo")[0])

    def allocate(self, size: int) -> int:
        return int(self._call("cuMemAlloc", size))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def upload(self, address: int, host: int, size: int) -> None:
        self._call("cuMemcpyHtoDAsync", address, host, size, self._stream)
        self.synchronize()

    def download(self, host: int, address: int, size: int) -> None:
        self._call("cuMemcpyDtoHAsync", host, address, size, self._stream)
        self.synchronize()

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def load_module(self, code: bytes) -> Handle:
        return self._call("cuModuleLoadData", code)

    def unload_module(self, module: Handle) -> None:
        self._call("cuModuleUnload", module)

    def function(self, module: Handle, name: str) -> Handle:
        return self._call("cuModuleGetFunction", module, name.encode())

    def _shaped(self, record: Any, launch: Launch) -> Any:
        record.gridDimX, record.gridDimY, record.gridDimZ = launch.blocks, 1, 1
        record.blockDimX, record.blockDimY, record.blockDimZ = launch.threads, 1, 1
        record.sharedMemBytes = 0
        return record

    def launch(self, launch: Launch) -> None:
        config = self._shaped(self._cuda.CUlaunchConfig(), launch)
        config.hStream = self._stream
        # Only in graphs: elsewhere the kernel before may be the one that writes the weights.
        if self._overlapping:
            overlap = self._cuda.CUlaunchAttribute()
            kinds = self._cuda.CUlaunchAttributeID
            overlap.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        self._call("cuLaunchKernelEx", config, launch.function, launch.parameters, 0)

    def begin_capture(self) -> None:
        mode = self._cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", self._stream, mode)
        self._overlapping = self._can_overlap

    def end_capture(self) -> Graph:
        self._overlapping = False
        with ExitStack() as on_failure:
            source = self._call("cuStreamEndCapture", self._stream)
            on_failure.callback(self._call, "cuGraphDestroy", source)
            count = self._call("cuGraphGetNodes", source, 0)[1]
            nodes = self._call("cuGraphGetNodes", source, count)[0]
            executable = self._call("cuGraphInstantiate", source, 0)
            on_failure.pop_all()
        return Graph(source, executable, nodes[-1] if nodes else None)

    def replay(self, graph: Graph) -> None:
        self._call("cuGraphLaunch", graph.executable, self._stream)

    def timed_replay(self, graph: Graph) -> float:
        with ExitStack() as owned:
            events = []
            for _ in range(2):
                events.append(self._call("cuEventCreate", 0))
                owned.callback(self._call, "cuEventDestroy", events[-1])
            self._call("cuEventRecord", events[0], self._stream)
            self.replay(graph)
            self._call("cuEventRecord", events[1], self._stream)
            self._call("cuEventSynchronize", events[1])
            return float(self._call("cuEventElapsedTime", *events)) / 1000

    def replace_last_launch(self, graph: Graph, launch: Launch) -> None:
        node = self._shaped(self._cuda.CUDA_KERNEL_NODE_PARAMS(), launch)
        node.func, node.kernelParams = launch.function, launch.parameters
        self._call("cuGraphExecKernelNodeSetParams", graph.executable, graph.last_node, node)

    def destroy_graph(self, graph: Graph) -> None:
        try:
            self._call("cuGraphExecDestroy", graph.executable)
        finally:
            self._call("cuGraphDestroy", graph.source)


DRIVER = CudaDriver
