"""`compile`: builds the kernels for GPUs that need not be present, into the cache."""

import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from dtypesweep.backends.gpu import plans
from dtypesweep.backends.gpu.compiler import Compiler
from dtypesweep.backends.gpu.cuda import nvidia_target
from dtypesweep.backends.gpu.driver import Target, TargetUnknown, driver_class
from dtypesweep.backends.gpu.layout import Tiling
from dtypesweep.backends.gpu.rocm import amd_target
from dtypesweep.backends.gpu.source import Program
from dtypesweep.errors import BackendError, BackendUnavailable, InputError
from dtypesweep.formats.storage import Storage
from dtypesweep.jobs.records import Interrupted, Outcome

_CURES = {
    "rocm": "set ROCM_PATH to a ROCm with hipRTC (scripts/get-toolchain puts one in .toolchain)",
    "cuda": "NVRTC comes with the `cuda` extra",
}
_PROCESSORS = 128
# (tokens, rows) that lead a device of that size to every variant of a linear kernel.
_LINEAR_PROBLEMS = (1, 8), (1, 2048), (1, 65536), (16, 4096), (2048, 4096)
# (states, shared decay) of the smoke block, Mamba and Mamba-2.
_SCANS = (1, True), (16, False), (128, True)


@dataclass(kw_only=True)
class KernelRow:
    target: str
    kernel: str
    dtype: str | None
    variant: str
    status: str = "pass"
    message: str | None = None
    registers: int | None = None
    spilled_bytes: int | None = None
    shared_bytes: int | None = None


@dataclass(kw_only=True)
class CompileReport(Outcome):
    results: list[KernelRow] = field(default_factory=list)


def parse_targets(names: Iterable[str]) -> list[Target]:
    targets = []
    for name in (part.strip().lower() for entry in names for part in entry.split(",")):
        if re.fullmatch(r"gfx[0-9a-f]{3,4}(:\w+[+-])*", name):
            targets.append(amd_target(name))
        elif re.fullmatch(r"sm_[0-9]{2,3}", name):
            targets.append(nvidia_target(name))
        else:
            raise InputError(f"--arch {name!r} is not a target such as gfx942 or sm_90")
    return list(dict.fromkeys(targets))


def catalogue(target: Target, storages: Iterable[Storage]) -> dict[Program, str | None]:
    """Every program that the published models need, and the first dtype that uses it."""
    shared = [Program.of(name) for name in ("elementwise", "stream", "rmsnorm", "rotary", "score")]
    for length in 1, 2:
        shared.append(plans.conv(4, 1, length, 1).program)
        shared += [plans.scan(*kind, length, 1, 1).program for kind in _SCANS]
    programs: dict[Program, str | None] = dict.fromkeys(shared)
    for storage in storages:
        own = [plans.format_program(file, storage) for file in ("encode", "embed")]
        for kernels in ("portable", "matrix") if target.cores else ("portable",):
            for tokens, rows in _LINEAR_PROBLEMS:
                tiling = Tiling(storage, rows, 4096)
                plan = plans.linear(tiling, tokens, kernels, target, _PROCESSORS)
                own.append(plan.program)
                if plan.program.file == "linear_matrix":
                    programs.setdefault(plans.split_inputs(plan.block_tokens))
        for program in own:
            programs.setdefault(program, storage.dtype.name)
    return programs


def _compiler(target: Target) -> Compiler:
    """Tried on the smallest program, so that an unknown target is one error and not hundreds."""
    try:
        compiler = Compiler(driver_class(target.vendor)(), target)
    except TargetUnknown as error:
        raise InputError(f"--arch {error}") from error
    except (BackendUnavailable, BackendError) as error:
        raise BackendError(
            f"no compiler for {target.name}: {error}; {_CURES[target.vendor]}"
        ) from error
    try:
        compiler.get(Program.of("stream"))
    except BackendError as error:
        compiler.close()
        raise InputError(f"--arch {target.name}: {error}") from error
    return compiler


def _rows(
    compiler: Compiler, target: Target, program: Program, dtype: str | None
) -> list[KernelRow]:
    variant = " ".join(f"{k.lower()}={v}" for k, v in program.definitions if k != "FORMAT")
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
