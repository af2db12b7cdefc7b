"""Starts compiling what the checks will need. What is missed here compiles in its turn."""

from contextlib import closing, suppress

from dtypesweep.backends.gpu import plans
from dtypesweep.backends.gpu.backend import GpuBackend
from dtypesweep.backends.gpu.compiler import Compiler
from dtypesweep.backends.gpu.driver import Device, driver_class
from dtypesweep.backends.gpu.layout import Tiling
from dtypesweep.backends.gpu.source import Program
from dtypesweep.errors import BackendError
from dtypesweep.jobs.check.block_checks import matrix_shapes
from dtypesweep.jobs.check.case import Case
from dtypesweep.jobs.check.records import CheckRequest


def _programs(device: Device, kernels: str, case: Case) -> list[Program]:
    def linear(rows: int, columns: int) -> Program:
        tiling, tokens = Tiling(case.storage, rows, columns), case.sizes["tokens"]
        return plans.linear(
            tiling, tokens, case.kernels or kernels, device.target, device.processors
        ).program

    match case.op:
        case "decode" | "embed":
            return [plans.format_program("embed", case.storage)]
        case "encode":
            return [plans.format_program(file, case.storage) for file in ("encode", "embed")]
        case "linear" if device.target.cores or case.kernels != "matrix":
            return [linear(*case.take("rows columns"))]
        case "block":
            linears = [linear(*shape) for shape in matrix_shapes(case)]
            return [plans.format_program("encode", case.storage), *linears]
        case "conv":
            return [plans.conv(*case.take("taps sequences length channels")).program]
        case "scan":
            states, mamba2, length = case.take("states mamba2 length")
            return [plans.scan(states, mamba2 or states == 1, length, 1, 1).program]
        case "rmsnorm" | "rotary" | "score":
            return [Program.of(case.op)]
    return []


def _needed(device: Device, kernels: str, request: CheckRequest) -> list[Program]:
    cases = (case for case, dumped in request.jobs if dumped is None)
    return [*dict.fromkeys(p for case in cases for p in _programs(device, kernels, case))]


def compile_ahead(backend: GpuBackend, request: CheckRequest) -> None:
    for program in _needed(backend.device, backend.kernels, request):
        backend.runtime.expect(program)


def fill_cache(vendor: str, request: CheckRequest) -> None:
    """Compiles for the first GPU, or each of its twins would compile the same programs."""
    driver = driver_class(vendor)()
    # Each device meets any failure again, and reports it as its own.
    with suppress(BackendError):
        driver.device_count()
        device = driver.device(0)
        kernels = request.choice.kernels or driver.default_kernels(device.target)
        with closing(Compiler(driver, device.target)) as compiler:
            programs = _needed(device, kernels, request)
            for program in programs:
                compiler.begin(program)
            for program in programs:
                compiler.get(program)
