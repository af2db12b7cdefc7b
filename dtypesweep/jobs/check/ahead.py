"""Starts compiling what the checks will need. What is missed here compiles in its turn."""

from collections.abc import Iterable

from dtypesweep.backends.gpu import plans
from dtypesweep.backends.gpu.backend import GpuBackend
from dtypesweep.backends.gpu.layout import Tiling
from dtypesweep.backends.gpu.source import Program
from dtypesweep.jobs.check.block_checks import matrix_shapes
from dtypesweep.jobs.check.case import Case


def _linear(backend: GpuBackend, case: Case, rows: int, columns: int) -> Program:
    tiling = Tiling(case.storage, rows, columns)
    return backend.plan(tiling, case.sizes["tokens"], case.kernels).program


def _programs(backend: GpuBackend, case: Case) -> list[Program]:
    match case.op:
        case "decode" | "embed":
            return [plans.format_program("embed", case.storage)]
        case "encode":
            return [plans.format_program(file, case.storage) for file in ("encode", "embed")]
        case "linear" if case.kernels in backend.kernel_choices:
            return [_linear(backend, case, *case.take("rows columns"))]
        case "block":
            linears = [_linear(backend, case, *shape) for shape in matrix_shapes(case)]
            return [plans.format_program("encode", case.storage), *linears]
        case "conv":
            return [plans.conv(*case.take("taps sequences length channels")).program]
        case "scan":
            states, mamba2, length = case.take("states mamba2 length")
            return [plans.scan(states, mamba2 or states == 1, length, 1, 1).program]
        case "rmsnorm" | "rotary" | "score":
            return [Program.of(case.op)]
    return []


def compile_ahead(backend: GpuBackend, cases: Iterable[Case]) -> None:
    for case in cases:
        for program in _programs(backend, case):
            backend.runtime.expect(program)
