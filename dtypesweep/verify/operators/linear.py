"""The product with a packed matrix, in every dtype and every variant of its kernels."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.random import Generator

from dtypesweep.backends.operators import Matrix, Tensor
from dtypesweep.backends.shapes import LinearShape, Shape
from dtypesweep.backends.vendors import COMPILED, KERNEL_SETS
from dtypesweep.formats.registry import DType
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import row_blocks, spans
from dtypesweep.reference import operators as reference
from dtypesweep.verify.case import PAST_A_GRID_SIDE, Arrays, Case, normal
from dtypesweep.verify.expected import reference_decode, reference_rows
from dtypesweep.verify.operator import Operator
from dtypesweep.verify.operators.stored import ODD_GROUP, dtype_case, encoded_of, encoded_weights
from dtypesweep.verify.outputs import GuardedMemory, Output
from dtypesweep.verify.sampler import ROW_SAMPLE, Sampler

# (kernels, scale, tokens, rows, columns). Between them, every variant of every linear kernel goes
# round its loop over columns, past several groups, and is split across blocks if it can be.
_LINEAR_SHAPES = (
    ("portable", "group:128", 8, 523, 2100),
    ("portable", ODD_GROUP, 7, 300, 2100),
    ("portable", ODD_GROUP, 3, 37, 2300),
    ("portable", "tensor", 2, 33, 31),
    ("portable", "group:128", 131, 129, 161),
    ("portable", ODD_GROUP, 9, 63, 1100),
    ("matrix", "group:128", 17, 263, 1100),
    ("matrix", "group:128", 65, 257, 161),
    ("matrix", "group:128", 33, 31, 1000),
    ("matrix", "group:32", 5, 65, 1000),
    ("matrix", ODD_GROUP, 33, 31, 1000),
    (COMPILED, ODD_GROUP, 2, 37, 1100),
)
# (tokens, rows, columns) for the variants that those miss: linear_vector's on the largest chips,
# linear_batch's with several blocks, and linear_tiled's when it is split.
_PORTABLE_SHAPES = (8, 1143, 1030), (8, 573, 1030), (19, 135, 300), (129, 15, 1100)
# (scale, tokens, rows, columns, style) for linear_single, which takes large matrices of few bits.
_SINGLE_SHAPES = ("group:128", 2, 1063, 4700, "range"), (ODD_GROUP, 1, 1029, 300, "residual")
# Rows as long as real models have, along which rounding errors of one sign would add up.
_LONG_COLUMNS = 32768, 16384
# (kernels, tokens) that reach each linear kernel.
_LONG_PRODUCTS = ("matrix", 17), ("portable", 1), ("portable", 9), ("matrix", 33)
# (tokens, rows, columns) that lead a large device to every variant that published models use.
_PUBLISHED = [(1, 8, 4096), (1, 65536, 4096), (16, 4096, 4096), (2048, 4096, 4096)]
_PUBLISHED += [(1, 2048, columns) for columns in (2048, 4096)]
_COARSE = "coarse_linear"
# Each of two operands may be rounded to 11 bits.
_COARSE_TOLERANCE = 2 * 2.0**-11


def verify(
    sample: Sampler,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Iterator[Output]:
    """A bias or a residual could dwarf an error, so the product is also run without them."""
    backend = sample.backend
    stored = sample.stored(matrix)
    inputs = reference.wide(sample.tokens(x))
    label, outputs = f"by {stored.master.name}", out.shape[1]
    runs = row_blocks(outputs, x.shape[1]) if sample.whole else sample.runs(outputs, ROW_SAMPLE)
    rows = np.r_[tuple(runs)]
    parts = (reference_rows(stored, runs[span]) for span in spans(len(runs), 16))
    sums = np.hstack([reference.linear(inputs, part) for part in parts])
    host_bias = None if bias is None else sample.read(bias)[:, rows]
    host_residual = None if residual is None else sample.tokens(residual)[:, rows]
    expected = reference.finish_linear(sums, host_bias, host_residual, relu)
    if expected is not sums:
        with backend.scope():
            backend.linear(x, matrix, bare := backend.empty(*out.shape))
            actual = sample.tokens(bare)[:, rows]
        yield Output(label, actual, sums)
    backend.linear(x, matrix, out, bias, residual, relu)
    yield Output(label, sample.tokens(out)[:, rows], expected)


def _cases(dtype: DType, first: bool) -> Iterator[Case]:
    """`first` adds the cases that would show nothing new for a second dtype."""
    for kernels, scale, tokens, rows, columns in _LINEAR_SHAPES:
        for style in "residual", "range":
            sizes = {"tokens": tokens, "rows": rows, "columns": columns, style: True}
            yield dtype_case("linear", dtype, scale, kernels, **sizes)
    for tokens, rows, columns in _PORTABLE_SHAPES[dtype.bits > 16 :]:
        sizes = {"tokens": tokens, "rows": rows, "columns": columns}
        yield dtype_case("linear", dtype, ODD_GROUP, "portable", **sizes)
    for scale, tokens, rows, columns, style in _SINGLE_SHAPES if dtype.bits <= 4 else ():
        sizes = {"tokens": tokens, "rows": rows, "columns": columns, style: True}
        yield dtype_case("linear", dtype, scale, "matrix", **sizes)
    for kernels in "portable", "matrix":
        by_channel = partial(dtype_case, "linear", dtype, "channel", kernels)
        yield by_channel(tokens=64, rows=48, columns=32, relu=True)
        shapes = [(tokens, 33, 63) for tokens in (*range(1, 10), 31, 32, 33)]
        # Several blocks of rows, in a whole band of tokens and a narrower one.
        shapes += [(2177, 257, 5)]
        # With rows of whole blocks, these two would be too large.
        shapes += [(9, PAST_A_GRID_SIDE, 3), (PAST_A_GRID_SIDE, 3, 5)] * (dtype.scaling.block == 1)
        for tokens, rows, columns in shapes if first else ():
            yield by_channel(tokens=tokens, rows=rows, columns=columns)
    for columns in _LONG_COLUMNS[: None if first else 1]:
        for kernels, tokens in _LONG_PRODUCTS[: None if first else 2]:
            sizes = {"tokens": tokens, "rows": 16, "columns": columns}
            yield dtype_case("linear", dtype, "group:128", kernels, **sizes)


def make_linear(case: Case, random: Generator) -> Arrays:
    tokens, rows, columns = case.take("tokens rows columns")
    arrays = encoded_weights(case, random) | {"x": normal(random, tokens, columns)}
    if "range" in case.sizes:
        arrays["x"][1::2, columns // 2] = 1e4
        arrays["x"] *= np.geomspace(1e-20, 1e20, tokens, dtype=np.float32)[:, None]
    if "relu" in case.sizes or "residual" in case.sizes:
        arrays["bias"] = normal(random, 1, rows)
    if "residual" in case.sizes:
        arrays["residual"] = normal(random, tokens, rows)
    return arrays


def run_linear(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    encoded, x, relu = encoded_of(case, arrays), arrays["x"], "relu" in case.sizes
    terms = arrays.get("bias"), arrays.get("residual")
    expected = reference.linear(x, reference_decode(encoded), *terms, relu)
    out = memory.output(*expected.shape)
    backend, tolerance = memory.backend, reference.TOLERANCE
    if case.op == _COARSE:
        backend, tolerance = backend.with_coarse_linears(), _COARSE_TOLERANCE
    matrix = backend.load(encoded)
    bias, residual = map(memory.optional_input, terms)
    backend.linear(memory.input(x), matrix, out, bias, residual, relu)
    return [Output("out", backend.read(out), expected, tolerance, each_row="range" in case.sizes)]


def _coarse_cases(dtype: DType, first: bool) -> Iterator[Case]:
    sizes = {"tokens": 65, "rows": 257, "columns": 300, "range": True}
    if first:
        yield dtype_case(_COARSE, dtype, "group:128", "portable", **sizes)
    # Wider dtypes are multiplied in bfloat16 terms, which are never cut short.
    if dtype.bits <= 16:
        yield dtype_case(_COARSE, dtype, "group:128", "matrix", **sizes)


def _linear_shapes(case: Case) -> list[Shape]:
    tokens, rows, columns = case.take("tokens rows columns")
    is_coarse = case.op == _COARSE
    return [LinearShape(case.storage, tokens, rows, columns, case.kernels, is_coarse=is_coarse)]


def _published(storage: Storage) -> list[Shape]:
    return [LinearShape(storage, *size, kernels) for kernels in KERNEL_SETS for size in _PUBLISHED]


OPERATOR = Operator(
    name="linear",
    verifiers={"linear": ("linear", verify)},
    make=make_linear,
    run=run_linear,
    dtype_cases=_cases,
    dtype_shapes=_published,
    case_shapes=_linear_shapes,
)
COARSE_LINEAR = Operator(
    name=_COARSE,
    make=make_linear,
    run=run_linear,
    dtype_cases=_coarse_cases,
    rare_shapes=lambda storage: [LinearShape(storage, *_PUBLISHED[3], "matrix", is_coarse=True)],
    case_shapes=_linear_shapes,
    is_compiled=False,
)
