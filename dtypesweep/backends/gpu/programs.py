"""The one list of the programs that each operation needs."""

from collections.abc import Iterable

from dtypesweep.backends.gpu import plans
from dtypesweep.backends.gpu.driver import Target
from dtypesweep.backends.gpu.layout import Tiling
from dtypesweep.backends.gpu.source import Program
from dtypesweep.backends.shapes import (
    AttentionShape,
    ConvShape,
    EmbedShape,
    EncodeShape,
    LinearShape,
    RoundedScanShape,
    ScanShape,
    Shape,
)
from dtypesweep.formats.storage import Storage

_SINGLE_VARIANTS = "elementwise", "stream", "rmsnorm", "rotary", "score", "gram", "route"
# (states, shared decay) of the smoke block, Mamba and Mamba-2.
_SCANS = (1, True), (16, False), (128, True)
# (tokens, rows) that lead a device of this many processors to every variant of a linear kernel.
_LINEARS = (1, 8), (1, 2048), (1, 65536), (16, 4096), (2048, 4096)
_PROCESSORS = 128


def _linear(shape: LinearShape, target: Target, processors: int, kernels: str) -> list[Program]:
    kernels = shape.kernels or kernels
    if kernels == "matrix" and not target.matrix_cores:
        return []
    tiling = Tiling(shape.storage, shape.rows, shape.columns)
    plan = plans.linear(tiling, shape.tokens, kernels, target, processors)
    if plan.program.file == "linear_matrix":
        return [plan.program, plans.split_inputs(plan.block_tokens)]
    return [plan.program]


def programs_for(
    shapes: Iterable[Shape], target: Target, processors: int, kernels: str
) -> list[Program]:
    programs = []
    for shape in shapes:
        match shape:
            case EncodeShape(storage):
                programs.append(plans.encode(storage))
            case EmbedShape(storage):
                programs.append(plans.format_program("embed", storage))
            case LinearShape():
                programs += _linear(shape, target, processors, kernels)
            case ConvShape(taps, length):
                programs.append(plans.conv(taps, 1, length, 1).program)
            case ScanShape(states, shared_decay, length):
                programs.append(plans.scan(states, shared_decay, length, 1, 1).program)
            case RoundedScanShape(storage, states):
                programs.append(plans.rounded_scan(storage, states, 1).program)
            case AttentionShape(head_width, queries):
                programs.append(plans.attention(head_width, queries, 1, 1, 1).program)
            case str(name):
                programs.append(Program.of(name))
    return list(dict.fromkeys(programs))


def catalogue(target: Target, storages: Iterable[Storage]) -> dict[Program, str | None]:
    """Lists every program that the published models need, with the first dtype that uses it."""
    shapes: list[Shape] = [*_SINGLE_VARIANTS]
    for length in 1, 2:
        shapes += [ConvShape(4, length), *(ScanShape(*scan, length) for scan in _SCANS)]
    shapes += [AttentionShape(width, queries) for width in (64, 128) for queries in (1, 2048)]
    programs = dict.fromkeys(programs_for(shapes, target, _PROCESSORS, "portable"))
    for storage in storages:
        shapes = [EncodeShape(storage), EmbedShape(storage)]
        for kernels in "portable", "matrix":
            shapes += [LinearShape(storage, *sizes, 4096, kernels) for sizes in _LINEARS]
        for program in programs_for(shapes, target, _PROCESSORS, "portable"):
            decodes = "FORMAT" in dict(program.definitions)
            programs.setdefault(program, storage.dtype.name if decodes else None)
    return programs
