"""The one list of the programs that each operation needs."""

from collections.abc import Iterable

from dtypesweep.backends.gpu import linear_plans, plans
from dtypesweep.backends.gpu.driver import Target
from dtypesweep.backends.gpu.layout import Tiling
from dtypesweep.backends.gpu.linear_plans import BlockPlan, Product
from dtypesweep.backends.gpu.source import Program
from dtypesweep.backends.shapes import (
    AttentionShape,
    CoarseGramShape,
    ConvShape,
    EmbedShape,
    EncodeShape,
    LinearAndScanShape,
    LinearShape,
    RoundColumnsShape,
    RoundedScanShape,
    ScanShape,
    Shape,
)


def _linear(shape: LinearShape, target: Target, processors: int, kernels: str) -> list[Program]:
    kernels = shape.kernels or kernels
    if kernels == "matrix" and not target.matrix_cores:
        return []
    tiling = Tiling(shape.storage, shape.rows, shape.columns)
    # A convolution of one tap is never fused.
    taps = shape.conv_taps * (shape.conv_taps > 1)
    product = Product(tiling, shape.tokens, taps, shape.experts, shape.is_coarse)
    plan = linear_plans.linear(product, kernels, target, processors)
    if not isinstance(plan, BlockPlan):
        return [plan.program]
    splitting = [plan.inputs.program] if plan.inputs else []
    return [plan.program, *splitting, *[linear_plans.SORT_PAIRS] * (shape.experts > 0)]


def _scan(shape: ScanShape, target: Target, processors: int, kernels: str) -> list[Program]:
    states = shape.states
    kernels = (shape.kernels or kernels) if target.matrix_cores else "portable"
    match plans.scan_kernel(states, shape.shared_decay, shape.length, kernels, shape.by_delta_rule):
        case "scan_step":
            plan = plans.scan_step(states, shape.shared_decay, 1)
        case "delta_step":
            plan = plans.delta_step(states, 1)
        case "scan":
            plan = plans.scan(states, shape.shared_decay, (1, shape.channels), target, processors)
        case "delta_rule":
            plan = plans.delta_rule(states, 1, 1)
        case chunked:
            files = plans.PREPARED_BY[chunked], chunked
            return [plans.chunk_program(file, states, target) for file in files]
    return [plan.program]


def programs_for(
    shapes: Iterable[Shape], target: Target, processors: int, kernels: str
) -> list[Program]:
    programs: list[Program] = []
    for shape in shapes:
        match shape:
            case EncodeShape(storage):
                programs += filter(None, [plans.encode(storage), plans.search_ranges(storage)])
            case RoundColumnsShape(storage):
                programs.append(plans.round_columns(storage.element))
            case EmbedShape(storage):
                programs.append(plans.format_program("embed", storage))
            case LinearShape():
                programs += _linear(shape, target, processors, kernels)
            case ConvShape(taps, length):
                programs.append(plans.conv(taps, 1, length, 1).program)
            case ScanShape():
                programs += _scan(shape, target, processors, kernels)
            case LinearAndScanShape(storage, columns, states):
                plan = plans.linear_and_scan(Tiling(storage, 1, columns), states, 1)
                programs += [plan.program] if plan else []
            case RoundedScanShape(storage, states):
                programs.append(plans.rounded_scan(storage, states, 1).program)
            case AttentionShape(head_width, queries):
                programs.append(plans.attention(head_width, queries, 1, 1, 1).program)
            case CoarseGramShape(own) if target.matrix_cores and (own or kernels) != "portable":
                programs.append(plans.coarse_gram(target).program)
            case str(name):
                programs.append(Program.of(name))
    return list(dict.fromkeys(programs))
