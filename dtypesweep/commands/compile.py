"""`compile`: builds the kernels for GPUs that need not be present, into the cache."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from dtypesweep.backends.encoder_constants import for_blocks, for_ranges
from dtypesweep.backends.gpu.compiler import Compiler
from dtypesweep.backends.gpu.driver import Target, TargetUnknown, driver_class
from dtypesweep.backends.gpu.programs import programs_for
from dtypesweep.backends.gpu.source import Program
from dtypesweep.backends.vendors import VENDORS
from dtypesweep.commands.outcome import Interrupted, Outcome
from dtypesweep.errors import BackendError, BackendUnavailable, InputError
from dtypesweep.formats.storage import Storage
from dtypesweep.verify.operators import OPERATORS
from dtypesweep.verify.verdict import Status

# Variants are chosen for a device of this many processors.
_PROCESSORS = 128
# The smallest program, which belongs to no operator: it measures bandwidth.
_STREAM = "stream"
_IMPLIED_BY_DTYPE = {"FORMAT", "SCALING", "CODEBOOK", *for_ranges()}
_IMPLIED_BY_DTYPE |= {*for_blocks(Storage.of("q4_0")), *for_blocks(Storage.of("iq2_s"))}


@dataclass(kw_only=True)
class KernelRow:
    target: str
    kernel: str
    dtype: str | None
    variant: str
    status: Status = "pass"
    message: str | None = None
    registers: int | None = None
    spilled_bytes: int | None = None
    shared_bytes: int | None = None
    occupancy: int | None = None


@dataclass(kw_only=True)
class CompileReport(Outcome):
    results: list[KernelRow] = field(default_factory=list)


def _parse_target(name: str) -> Target:
    for vendor in VENDORS:
        if target := driver_class(vendor).parse_target(name):
            return target
    raise InputError(f"--arch {name!r} is not a target such as gfx942 or sm_90")


def parse_targets(names: Iterable[str]) -> list[Target]:
    parts = (part.strip().lower() for entry in names for part in entry.split(","))
    return list(dict.fromkeys(map(_parse_target, parts)))


def catalogue(target: Target, storages: Iterable[Storage]) -> dict[Program, str | None]:
    """Lists every program that the published models need, with the first dtype that uses it."""
    shapes = [_STREAM, *(shape for operator in OPERATORS.values() for shape in operator.shapes)]
    programs = dict.fromkeys(programs_for(shapes, target, _PROCESSORS, "portable"))
    for index, storage in enumerate(storages):
        shapes = [s for operator in OPERATORS.values() for s in operator.dtype_shapes(storage)]
        if index == 0:
            shapes += (s for operator in OPERATORS.values() for s in operator.rare_shapes(storage))
        for program in programs_for(shapes, target, _PROCESSORS, "portable"):
            decodes = "FORMAT" in dict(program.definitions)
            programs.setdefault(program, storage.dtype.name if decodes else None)
    return programs


def count_programs(targets: list[Target], storages: list[Storage]) -> int:
    return sum(len(catalogue(target, storages)) for target in targets)


def _compiler(target: Target) -> Compiler:
    """Tries the smallest program first, so that an unknown target is one error, not many."""
    driver = driver_class(target.vendor)()
    try:
        compiler = Compiler(driver, target)
    except TargetUnknown as error:
        raise InputError(f"--arch {error}") from error
    except (BackendUnavailable, BackendError) as error:
        raise BackendError(
            f"no compiler for {target.name}: {error}; {driver.compiler_cure}"
        ) from error
    try:
        compiler.get(Program.of(_STREAM))
    except BackendError as error:
        compiler.close()
        raise InputError(f"--arch {target.name}: {error}") from error
    return compiler


def _rows(
    compiler: Compiler, target: Target, program: Program, dtype: str | None
) -> list[KernelRow]:
    shown = ((k, value) for k, value in program.definitions if k not in _IMPLIED_BY_DTYPE)
    variant = " ".join(f"{name.lower()}={value}" for name, value in shown)
    row = KernelRow(target=target.name, kernel=program.file, dtype=dtype, variant=variant)
    try:
        log = compiler.get(program).log
    except BackendError as error:
        return [replace(row, status="error", message=str(error))]
    resources = driver_class(target.vendor)().resources(log)
    return [replace(row, **vars(kernel)) for kernel in resources] or [row]


def precompile(
    targets: list[Target], storages: list[Storage], on_program: Callable[[], None] = lambda: None
) -> CompileReport:
    report = CompileReport(settings={"targets": [target.name for target in targets]})
    try:
        with ExitStack() as owned:
            compilers = [owned.enter_context(closing(_compiler(target))) for target in targets]
            for target, compiler in zip(targets, compilers, strict=True):
                programs = catalogue(target, storages)
                for program in programs:
                    compiler.begin(program)
                for program, dtype in programs.items():
                    report.results += _rows(compiler, target, program, dtype)
                    on_program()
    except KeyboardInterrupt as interrupt:
        raise Interrupted(report) from interrupt
    report.complete = True
    return report
