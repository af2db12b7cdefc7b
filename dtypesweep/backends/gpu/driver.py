"""What a GPU vendor's file provides. Addresses are integers, and handles are the vendor's own."""

import ctypes
import importlib
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from dtypesweep.arguments import option
from dtypesweep.errors import BackendError, InputError

# The bindings are untyped.
Handle = Any
Argument = ctypes.Structure | ctypes.c_int | ctypes.c_float | ctypes.c_void_p


class OutOfMemory(BackendError):
    pass


class TargetUnknown(BackendError):
    """The compiler cannot build for this chip."""


@dataclass(frozen=True)
class Target:
    """The chip that code is compiled for."""

    vendor: str
    name: str
    wave: int
    # The name of its matrix instructions, if it has any.
    matrix_cores: str | None
    # The most warps that a block of linear_vector can have without running out of registers.
    most_warps: int = 8
    # Likewise, the most tiles of rows that a thread of linear_batch can have.
    most_batch_tiles: int = 3
    # Whether linear_vector fetches a whole K-tile ahead even where that is several runs.
    fetches_k_tiles: bool = False
    # How many 16-bit products its matrix cores do in the time of the portable kernels' one.
    matrix_gain: float = math.inf

    @property
    def default_kernels(self) -> str:
        return "matrix" if self.matrix_cores else "portable"

    @property
    def has_wmma(self) -> bool:
        return str(self.matrix_cores).startswith("wmma")

    @property
    def multiplies_float16(self) -> bool:
        """CDNA 2's matrix cores flush subnormals to zero, which float16's range cannot spare."""
        return self.matrix_cores is not None and not self.name.startswith("gfx90a")


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    target: Target
    integrated: bool
    memory_bytes: int
    cache_bytes: int
    processors: int
    # Tells a card from its twins, whichever of them are visible.
    pci_bus: int = 0


@dataclass(frozen=True)
class Resources:
    """What the compiler gave one kernel."""

    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    # The waves that fit on one SIMD at once.
    occupancy: int | None


class Launch:
    def __init__(
        self, function: Handle, blocks: int, threads: int, arguments: list[Argument]
    ) -> None:
        self.function, self.blocks, self.threads = function, blocks, threads
        # The runtime is given only addresses, so both lists must outlive the call.
        self._arguments = arguments
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self.parameters = ctypes.addressof(self._pointers)


@dataclass
class Graph:
    source: Handle
    executable: Handle
    last_node: Handle


class Driver(ABC):
    """One device and one stream. Every method raises BackendError when the runtime objects."""

    vendor: ClassVar[str]
    # Whether the matrix kernels have run on this vendor's hardware, and so need no self-test.
    trusts_matrix_cores: ClassVar[bool]
    # How to get the vendor's compiler.
    compiler_cure: ClassVar[str]

    @staticmethod
    @abstractmethod
    def parse_target(name: str) -> Target | None:
        """Returns None for a name that is not one of this vendor's."""

    @abstractmethod
    def device_count(self) -> int:
        """Raises BackendUnavailable if there is no device."""

    @abstractmethod
    def device(self, index: int) -> Device: ...

    @abstractmethod
    def versions(self) -> dict[str, str]: ...

    def warnings(self) -> tuple[str, ...]:
        return ()

    def graph_warning(self, versions: dict[str, str]) -> str | None:
        """Says what is known to be wrong with this release's graphs."""
        return None

    @abstractmethod
    def library(self) -> str | None:
        """Names the runtime library that has been loaded."""

    @abstractmethod
    def compiler(self) -> str:
        """Gives text that changes when the compiler does. Needs no device."""

    @abstractmethod
    def options(self, target: Target) -> list[str]: ...

    @abstractmethod
    def compile(self, source: str, options: list[str]) -> tuple[bytes, str]:
        """Gives the code object and the log. Needs no device, and may kill the process."""

    @abstractmethod
    def resources(self, log: str) -> list[Resources]: ...

    @abstractmethod
    def open(self, device: Device) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Works also after an `open` that failed halfway."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, host: int, size: int) -> None:
        """Returns when the copy is done, as `download` does."""

    @abstractmethod
    def download(self, host: int, address: int, size: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def load_module(self, code: bytes) -> Handle: ...

    @abstractmethod
    def unload_module(self, module: Handle) -> None: ...

    @abstractmethod
    def function(self, module: Handle, name: str) -> Handle: ...

    @abstractmethod
    def launch(self, launch: Launch) -> None: ...

    @abstractmethod
    def begin_capture(self) -> None: ...

    @abstractmethod
    def end_capture(self) -> Graph:
        """Leaves the stream usable even when it fails."""

    @abstractmethod
    def replay(self, graph: Graph) -> None: ...

    @abstractmethod
    def timed_replay(self, graph: Graph) -> float:
        """Gives the seconds between two events on the stream."""

    @abstractmethod
    def replace_last_launch(self, graph: Graph, launch: Launch) -> None: ...

    @abstractmethod
    def destroy_graph(self, graph: Graph) -> None: ...


def driver_class(vendor: str) -> type[Driver]:
    found: type[Driver] = importlib.import_module(f"{__package__}.{vendor}").DRIVER
    return found


def choose_device(driver: Driver, count: int, index: int | None) -> Device:
    # A device that is named must not depend on the others' health.
    if index is not None and index < count:
        return driver.device(index)
    devices = [*map(driver.device, range(count))]
    if index is not None:
        present = ", ".join(f"{device.index} ({device.name})" for device in devices)
        raise InputError(f"{option('device', index)}: no such device; there is {present}")
    return next((device for device in devices if not device.integrated), devices[0])


def loaded_libraries(prefix: str) -> list[Path]:
    """This is the only way to see which file the system's loader chose."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
    paths = {Path(line.split(maxsplit=5)[-1]) for line in lines}
    return sorted(path for path in paths if path.name.startswith(prefix))
