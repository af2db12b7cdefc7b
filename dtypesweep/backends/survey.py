"""What can be learned of a vendor's GPUs, or made ready for them, without opening one."""

from collections.abc import Iterable
from contextlib import closing, suppress

from dtypesweep.backends.base import DeviceFacts
from dtypesweep.backends.gpu.backend import describe
from dtypesweep.backends.gpu.compiler import Compiler
from dtypesweep.backends.gpu.driver import driver_class
from dtypesweep.backends.gpu.programs import programs_for
from dtypesweep.backends.shapes import Shape
from dtypesweep.errors import BackendError


class VendorSurvey:
    def __init__(self, vendor: str) -> None:
        self._driver = driver_class(vendor)()

    def warnings(self) -> tuple[str, ...]:
        return self._driver.warnings()

    def library(self) -> str | None:
        """Names the runtime library, once counting the GPUs has loaded it."""
        return self._driver.library()

    def count(self) -> int:
        """Raises BackendUnavailable if there is no GPU."""
        return self._driver.device_count()

    def devices(self) -> list[DeviceFacts]:
        return [describe(self._driver.device(index)) for index in range(self.count())]

    def fill_cache(self, shapes: Iterable[Shape], kernels: str | None) -> None:
        """Compiles for the first GPU, or each of its twins would compile the same programs."""
        # Each device meets any failure again, and reports it as its own.
        with suppress(BackendError):
            device = self._driver.device(0)
            kernels = kernels or device.target.default_kernels
            programs = programs_for(shapes, device.target, device.processors, kernels)
            with closing(Compiler(self._driver, device.target)) as compiler:
                for program in programs:
                    compiler.begin(program)
                for program in programs:
                    compiler.get(program)
