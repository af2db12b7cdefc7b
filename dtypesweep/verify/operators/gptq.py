"""GPTQ's steps: factoring a Hessian, laying a matrix out by columns, and rounding them."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from dtypesweep.arrays import Array
from dtypesweep.backends.calibration import SPAN, Batch, Columns
from dtypesweep.backends.shapes import EncodeShape, RoundColumnsShape, Shape
from dtypesweep.formats.codebooks import Codebook
from dtypesweep.formats.registry import DType
from dtypesweep.formats.storage import Storage
from dtypesweep.reference import calibration as reference
from dtypesweep.verify.case import Arrays, Case, cases_of, normal
from dtypesweep.verify.operator import Operator
from dtypesweep.verify.operators import gptq_vectors
from dtypesweep.verify.operators.stored import dtype_case
from dtypesweep.verify.outputs import GuardedMemory, Output

_MEMBERS = 2
_GROUPS = 5
_LIMIT = 2.0
_LEAST_PIVOT = 0.5


def _hessians(random: Generator, size: int) -> Array:
    x = normal(random, _MEMBERS, 2 * size, size) + normal(random, _MEMBERS, 2 * size, 1)
    hessians: Array = x.swapaxes(1, 2) @ x / size + np.eye(size, dtype=np.float32)
    return hessians.reshape(-1, size)


def _make_factor(case: Case, random: Generator) -> Arrays:
    squares = _hessians(random, size := case.sizes["size"])
    # The first member's last input is never reached, so its pivot must be raised.
    squares[size - 1], squares[:size, -1] = 0, 0
    return {"squares": squares}


def _run_factor(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    count, members = case.sizes["rows"], np.split(arrays["squares"], _MEMBERS)
    if not 0 < count <= min(SPAN, len(members[0])):
        raise ValueError("the square has no such rows")
    expected = np.vstack([reference.factor_rows(square, count, _LEAST_PIVOT) for square in members])
    squares = Batch(memory.state(arrays["squares"]), _MEMBERS)
    memory.backend.calibration.factor_rows(squares, count, _LEAST_PIVOT)
    return [Output("squares", memory.backend.read(squares.whole), expected, each_row=True)]


def _make_layout(case: Case, random: Generator) -> Arrays:
    rows, columns, bits = case.take("rows columns bits")
    codes = random.integers(0, 1 << bits, (columns, rows), np.int32)
    ids = random.permutation(columns).astype(np.int32)[:, None]
    return {"x": normal(random, rows, columns), "codes": codes, "ids": ids}


def _run_layout(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    backend, bits, order = memory.backend, case.sizes["bits"], arrays["ids"][:, 0]
    if sorted(order) != [*range(len(arrays["codes"]))] or not 0 < bits <= 16:
        raise ValueError("these are not an order of the columns, and codes that GPTQ gives")
    columns = np.clip(arrays["x"][:, order].T, -_LIMIT, _LIMIT)
    stream = reference.bit_stream(arrays["codes"][order].T, bits)
    ids, out = backend.upload(arrays["ids"]), memory.output(*columns.shape)
    backend.calibration.take_columns(memory.input(arrays["x"]), ids, _LIMIT, out)
    packed = backend.calibration.pack_codes(memory.input(arrays["codes"].view("f4")), ids, bits)
    return [
        Output("columns", backend.read(out), columns, exact=True),
        Output("stream", packed, stream, exact=True),
    ]


def _compensated(storage: Storage) -> Storage | None:
    rounded = Storage.of(storage.dtype, storage.scale or "tensor", "gptq")
    return rounded if rounded.fit == "gptq" else None


def _rounding_cases(dtype: DType, first: bool) -> Iterator[Case]:
    if isinstance(dtype.element, Codebook):
        yield from gptq_vectors.cases(dtype)
    elif _compensated(Storage.of(dtype)):
        for span, rows in (SPAN, 67), (23, 5):
            yield dtype_case("gptq", dtype, "channel", span=span, rows=rows)


def _rounding_shapes(storage: Storage) -> list[Shape]:
    rounded = _compensated(storage)
    return [EncodeShape(rounded), RoundColumnsShape(rounded)] if rounded else []


def _make_rounding(case: Case, random: Generator) -> Arrays:
    (span, rows), element = case.take("span rows"), case.storage.element
    if isinstance(element, Codebook):
        return gptq_vectors.make(case, random, element)
    low, high = element.extreme_levels
    arrays = {k: normal(random, _MEMBERS * span, rows) for k in ("weights", "pulls", "errors")}
    arrays["errors"] /= 8
    # A few weights then lie beyond the levels, and the scales have either sign, as ggml's do.
    sizes = random.uniform(4, 6, (_MEMBERS * _GROUPS, rows)) / (high - low)
    arrays["scales"] = (sizes * random.choice([-1, 1], sizes.shape)).astype(np.float32)
    if element.has_offset:
        arrays["offsets"] = arrays["scales"] * np.float32(-high / 2)
    # It is not symmetric, so that its transpose is plainly wrong.
    coupling = normal(random, _MEMBERS, span, span) / 8 + 2 * np.eye(span, dtype=np.float32)
    groups = random.integers(0, _GROUPS, (_MEMBERS * span, 1), np.int32)
    return arrays | {"coupling": coupling.reshape(-1, span), "groups": groups}


def _run_rounding(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    """A tie may fall either way, so each column is judged on the errors of those before it."""
    backend, element, weights = memory.backend, case.storage.element, arrays["weights"]
    if isinstance(element, Codebook):
        return gptq_vectors.run(memory, case, arrays, element)
    span, groups = arrays["coupling"].shape[1], arrays["groups"][:, 0]
    shapes = {arrays[k].shape for k in ("weights", "pulls", "errors")}
    if groups.min() < 0 or span > SPAN or shapes != {(_MEMBERS * span, weights.shape[1])}:
        raise ValueError("the columns do not fit their coupling")
    groups = groups + np.arange(len(groups)) // span * _GROUPS
    scales = arrays["scales"][groups].astype(np.float64)
    offsets = arrays["offsets"][groups] if element.has_offset else 0
    given = {k: Batch(memory.input(arrays[k]), _MEMBERS) for k in ("coupling", "scales", "weights")}
    written = {k: Batch(memory.state(arrays[k]), _MEMBERS) for k in ("pulls", "errors")}
    written["codes"] = Batch(memory.output(*weights.shape), _MEMBERS)
    columns = Columns(
        groups=Batch(backend.upload(arrays["groups"]), _MEMBERS),
        offsets=Batch(memory.input(arrays["offsets"]), _MEMBERS) if element.has_offset else None,
        **given,
        **written,
    )
    backend.calibration.round_columns(element, columns)
    pulls, errors, codes = (backend.read(batch.whole) for batch in written.values())
    parts = arrays["coupling"], weights, arrays["pulls"], arrays["errors"], errors
    members = zip(*(np.split(part, _MEMBERS) for part in parts), strict=True)
    scaled = (np.vstack([reference.compensated_targets(*m) for m in members]) - offsets) / scales
    # The op `decode` checks these against the reference.
    every = element.levels(np.arange(1 << element.bits).astype(element.code_type))
    levels = every.take(codes.view(np.int32), mode="clip")
    low, high = element.extreme_levels
    nearest = reference.nearest_levels(np.unique(every[(low <= every) & (every <= high)]), scaled)
    excess = (np.abs(levels - scaled) - np.abs(nearest - scaled)) * np.abs(scales)
    return [
        Output("distance beyond the nearest level's", excess.max(keepdims=True), np.zeros((1, 1))),
        Output("values", weights - errors, levels * scales + offsets),
        Output("pulls", pulls, np.zeros_like(pulls), exact=True),
    ]


FACTOR = Operator(
    name="factor",
    make=_make_factor,
    run=_run_factor,
    cases=cases_of("factor", "size rows", (1, 1), (SPAN, SPAN), (87, 23), (3 * SPAN + 3, SPAN)),
    shapes=["factor_rows"],
)
LAYOUT = Operator(
    name="layout",
    make=_make_layout,
    run=_run_layout,
    cases=cases_of("layout", "rows columns bits", (1, 1, 1), (37, 65, 3), (9, 33, 4), (5, 7, 16)),
    shapes=["by_column"],
    is_compiled=False,
)
ROUNDING = Operator(
    name="gptq",
    make=_make_rounding,
    run=_run_rounding,
    dtype_cases=_rounding_cases,
    rare_shapes=_rounding_shapes,
    case_shapes=lambda case: [RoundColumnsShape(case.storage)],
)
