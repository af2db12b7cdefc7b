"""AMD, through hip-python: the HIP runtime and hipRTC."""

import ctypes
import os
import re
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from dtypesweep.backends.gpu import absence
from dtypesweep.backends.gpu.driver import (
    Device,
    Driver,
    Graph,
    Handle,
    Launch,
    OutOfMemory,
    Resources,
    Target,
    loaded_libraries,
)
from dtypesweep.backends.gpu.rocm_install import bindings, library_path, newest_library, root
from dtypesweep.errors import BackendError

_RUNTIME = "libamdhip64.so"
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
# Chips, their matrix instructions, and the gain. Gains come from counting cycles, not from timing.
_MATRIX_CORES = (
    ("gfx90a", "mfma", 5.1),
    ("gfx94.|gfx950", "mfma", 10.2),
    ("gfx11[05].", "wmma11", 2.4),
    ("gfx120.", "wmma12", 4.8),
)


def amd_target(name: str) -> Target:
    chip = name.partition(":")[0]
    wave = 32 if re.fullmatch("gfx1...", chip) else 64
    for chips, cores, gain in _MATRIX_CORES:
        if re.fullmatch(chips, chip):
            return Target("rocm", chip, wave, cores, fetches_k_tiles=True, matrix_gain=gain)
    return Target("rocm", chip, wave, None, fetches_k_tiles=True)


def _loader_message(error: BaseException) -> str:
    """hip-python shows the system's message as a bytes literal."""
    quoted = re.search(r"""': b(["'])(.*)\1$""", str(error).strip())
    return " ".join((quoted[2] if quoted else str(error)).split())


def checked(module: Any, name: str, *arguments: object) -> Any:
    """Calls a binding, and returns what it gives besides its status."""
    try:
        status, *values = getattr(module, name)(*arguments)
    except (RuntimeError, ValueError) as error:  # a missing library or symbol; an unknown status
        raise BackendError(f"{name} failed: {_loader_message(error)}") from error
    if int(status):
        kind = OutOfMemory if status.name == "hipErrorOutOfMemory" else BackendError
        raise kind(f"{name} failed: {status.name}")
    return values[0] if len(values) == 1 else values


class RocmDriver(Driver):
    vendor = "rocm"
    trusts_matrix_cores = False
    compiler_cure = "set ROCM_PATH to a ROCm with hipRTC (scripts/get-toolchain fetches one)"

    @staticmethod
    def parse_target(name: str) -> Target | None:
        return amd_target(name) if re.fullmatch(r"gfx[0-9a-f]{3,4}(:\w+[+-])*", name) else None

    def __init__(self) -> None:
        self._owned = ExitStack()
        self.stream: Handle = None
        self._loaded = False
        self._images: list[bytes] = []

    @cached_property
    def _hip(self) -> Any:
        return bindings("hip")

    def _call(self, name: str, *arguments: object) -> Any:
        return checked(self._hip, name, *arguments)

    def _rtc(self, name: str, *arguments: object) -> Any:
        return checked(bindings("hiprtc"), name, *arguments)

    def device_count(self) -> int:
        try:
            status, count = self._hip.hipGetDeviceCount()
        except RuntimeError as error:
            raise absence.no_hip_runtime(_loader_message(error), root() / "lib") from error
        self._loaded = True
        absent = status.name in ("hipErrorNoDevice", "hipErrorInsufficientDriver")
        if int(status) and not absent:
            raise BackendError(f"hipGetDeviceCount failed: {status.name}")
        if absent or not count:
            raise absence.no_amd_device("; ".join([status.name, *self.warnings()]))
        return int(count)

    def device(self, index: int) -> Device:
        found = self._call("hipGetDeviceProperties", index)
        target = amd_target(found.gcnArchName)
        # RDNA's compute units work in pairs, and HIP counts those unless told not to.
        paired = target.wave == 32 and os.environ.get("GPU_ENABLE_WGP_MODE") != "0"
        processors = found.multiProcessorCount * (2 if paired else 1)
        sizes = found.totalGlobalMem, found.l2CacheSize, processors
        return Device(index, found.name, target, bool(found.integrated), *sizes, found.pciBusID)

    def versions(self) -> dict[str, str]:
        calls = {"hip_runtime": "hipRuntimeGetVersion", "hip_driver": "hipDriverGetVersion"}
        numbers = {name: self._call(call) for name, call in calls.items()}
        _, compiler_files = self._hiprtc()
        dotted = {k: f"{n // 10**7}.{n // 10**5 % 100}.{n % 10**5}" for k, n in numbers.items()}
        return dotted | {"hiprtc": " ".join(path.name for path in compiler_files)}

    def warnings(self) -> tuple[str, ...]:
        if _OVERRIDE not in os.environ:
            return ()
        if value := os.environ[_OVERRIDE]:
            return (f"{_OVERRIDE}={value} is set, so the target may not be the real chip",)
        return (f"{_OVERRIDE} is set and empty, which some runtimes reject: unset it",)

    def graph_warning(self, versions: dict[str, str]) -> str | None:
        if not versions["hip_runtime"].startswith("7.2."):
            return None
        return (
            "HIP 7.2 is reported to corrupt graphs (ROCm/clr 279, ROCm/hip 3887): "
            "if a replay fails here, try another release before you suspect the GPU"
        )

    def library(self) -> str | None:
        if not self._loaded:
            return None
        named = library_path("amdhip64")
        return named if os.path.isabs(named) else str(next(iter(loaded_libraries(_RUNTIME)), named))

    def _hiprtc(self) -> tuple[list[int], list[Path]]:
        """Its version stays the same across releases; its files, known once it loads, do not."""
        version = self._rtc("hiprtcVersion")
        paths = {Path(library_path("hiprtc")).resolve(), *loaded_libraries("libhiprtc")}
        return version, sorted(path for path in paths if path.exists())

    def compiler(self) -> str:
        version, paths = self._hiprtc()
        # hipRTC only drives libamd_comgr, which holds the compiler and is loaded on first use.
        beside = (newest_library("amd_comgr", [path.parent]) for path in paths)
        comgr = [*filter(None, beside)] or [Path(library_path("amd_comgr"))]
        stats = {path.resolve().name: path.stat() for path in (*paths, *comgr) if path.exists()}
        files = sorted(f"{name} {s.st_size} {int(s.st_mtime)}" for name, s in stats.items())
        return f"hipRTC {version} {files}"

    def options(self, target: Target) -> list[str]:
        remarks = "-Rpass-analysis=kernel-resource-usage"
        return [f"--offload-arch={target.name}", "-O3", "-std=c++17", "-ffp-contract=off", remarks]

    def compile(self, source: str, options: list[str]) -> tuple[bytes, str]:
        program = self._rtc("hiprtcCreateProgram", source.encode(), b"kernel.hip", 0, [], [])
        try:
            flags = [option.encode() for option in options]
            try:
                self._rtc("hiprtcCompileProgram", program, len(flags), flags)
            except BackendError as error:
                raise BackendError(f"{error}\n{self._log(program)}") from error
            code = bytearray(self._rtc("hiprtcGetCodeSize", program))
            self._rtc("hiprtcGetCode", program, code)
            return bytes(code), self._log(program)
        finally:
            self._rtc("hiprtcDestroyProgram", program.createRef())

    def _log(self, program: Handle) -> str:
        log = bytearray(self._rtc("hiprtcGetProgramLogSize", program) + 1)
        if len(log) > 2:
            self._rtc("hiprtcGetProgramLog", program, log)
        return log.decode(errors="replace").rstrip("\0")

    def resources(self, log: str) -> list[Resources]:
        def number(label: str, text: str) -> int:
            match = re.search(rf"\s{label}[^:\n]*: (\d+)", text)
            return int(match[1]) if match else 0

        return [
            Resources(
                text.split()[0],
                number("VGPRs", text) + number("AGPRs", text),
                number("ScratchSize", text),
                number("LDS Size", text),
                number("Occupancy", text) or None,
            )
            for text in log.split("Function Name: ")[1:]
        ]

    def open(self, device: Device) -> None:
        self._call("hipSetDevice", device.index)
        self.stream = self._call("hipStreamCreateWithFlags", self._hip.hipStreamNonBlocking)
        self._owned.callback(self._call, "hipStreamDestroy", self.stream)

    def close(self) -> None:
        self._images.clear()
        self._owned.close()

    def free_bytes(self) -> int:
        return int(self._call("hipMemGetInfo")[0])

    def allocate(self, size: int) -> int:
        return int(self._call("hipMalloc", size))

    def free(self, address: int) -> None:
        self._call("hipFree", address)

    def _copy(self, to: int, source: int, size: int, kind: object) -> None:
        self._call("hipMemcpyAsync", to, source, size, kind, self.stream)
        self.synchronize()

    def upload(self, address: int, host: int, size: int) -> None:
        self._copy(address, host, size, self._hip.hipMemcpyKind.hipMemcpyHostToDevice)

    def download(self, host: int, address: int, size: int) -> None:
        self._copy(host, address, size, self._hip.hipMemcpyKind.hipMemcpyDeviceToHost)

    def synchronize(self) -> None:
        self._call("hipStreamSynchronize", self.stream)

    def load_module(self, code: bytes) -> Handle:
        # HIP keeps a pointer to the image, where CUDA copies it.
        self._images.append(code)
        return self._call("hipModuleLoadData", code)

    def unload_module(self, module: Handle) -> None:
        self._call("hipModuleUnload", module)

    def function(self, module: Handle, name: str) -> Handle:
        return self._call("hipModuleGetFunction", module, name.encode())

    def launch(self, launch: Launch) -> None:
        geometry = launch.blocks, 1, 1, launch.threads, 1, 1, 0
        rest = self.stream, launch.parameters, None
        self._call("hipModuleLaunchKernel", launch.function, *geometry, *rest)

    def begin_capture(self) -> None:
        mode = self._hip.hipStreamCaptureMode.hipStreamCaptureModeThreadLocal
        self._call("hipStreamBeginCapture", self.stream, mode)

    def end_capture(self) -> Graph:
        with ExitStack() as on_failure:
            try:
                # hip-python's hipGraphGetNodes hands the runtime an uninitialised capacity.
                nodes = ctypes.POINTER(ctypes.c_void_p)()
                self._call("hipStreamGetCaptureInfo_v2", self.stream, ctypes.addressof(nodes))
                last_node = nodes[0] if nodes else None
            finally:
                source = self._call("hipStreamEndCapture", self.stream)
                on_failure.callback(self._call, "hipGraphDestroy", source)
            executable = self._call("hipGraphInstantiateWithFlags", source, 0)
            on_failure.pop_all()
        return Graph(source, executable, last_node)

    def replay(self, graph: Graph) -> None:
        self._call("hipGraphLaunch", graph.executable, self.stream)

    def timed_replay(self, graph: Graph) -> float:
        with ExitStack() as owned:
            events = []
            for _ in range(2):
                events.append(self._call("hipEventCreate"))
                owned.callback(self._call, "hipEventDestroy", events[-1])
            self._call("hipEventRecord", events[0], self.stream)
            self.replay(graph)
            self._call("hipEventRecord", events[1], self.stream)
            self._call("hipEventSynchronize", events[1])
            return float(self._call("hipEventElapsedTime", *events)) / 1000

    def replace_last_launch(self, graph: Graph, launch: Launch) -> None:
        node = self._hip.hipKernelNodeParams()
        node.func, node.kernelParams = launch.function, launch.parameters
        for extent, size in (node.gridDim, launch.blocks), (node.blockDim, launch.threads):
            extent.x, extent.y, extent.z = size, 1, 1
        self._call("hipGraphExecKernelNodeSetParams", graph.executable, graph.last_node, node)

    def destroy_graph(self, graph: Graph) -> None:
        try:
            self._call("hipGraphExecDestroy", graph.executable)
        finally:
            self._call("hipGraphDestroy", graph.source)


DRIVER = RocmDriver
