"""Operators on swept matrices. Their cases, for every dtype, are in `check`'s storage_checks."""

from collections.abc import Iterator

import numpy as np

from dtypesweep.backends.operators import Matrix, Tensor
from dtypesweep.parallel import row_blocks, spans
from dtypesweep.reference import operators as reference
from dtypesweep.verify.case import Output
from dtypesweep.verify.expected import reference_rows
from dtypesweep.verify.sampler import ROW_SAMPLE, Sampler


def verify_embed(sample: Sampler, matrix: Matrix, ids: Tensor, out: Tensor) -> Iterator[Output]:
    stored = sample.stored(matrix)
    rows, places = np.unique(sample.tokens(ids).view(np.int32)[:, 0], return_inverse=True)
    expected = reference_rows(stored, [slice(row, row + 1) for row in rows.tolist()])
    sample.backend.embed(matrix, ids, out)
    yield Output(f"by {stored.master.name}", sample.tokens(out), expected[places])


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
    backend, stored, inputs = (
        sample.backend,
        sample.stored(matrix),
        reference.wide(sample.tokens(x)),
    )
    label, outputs = f"by {stored.master.name}", out.shape[1]
    runs = row_blocks(outputs, x.shape[1]) if sample.whole else sample.runs(outputs, ROW_SAMPLE)
    rows = np.r_[tuple(runs)]
    parts = (reference_rows(stored, runs[span]) for span in spans(len(runs), 16))
    sums = np.hstack([reference.linear(inputs, part) for part in parts])
    expected = reference.finish_linear(
        sums,
        None if bias is None else sample.read(bias)[:, rows],
        None if residual is None else sample.tokens(residual)[:, rows],
        relu,
    )
    if expected is not sums:
        with backend.scope():
            backend.linear(x, matrix, bare := backend.empty(*out.shape))
            actual = sample.tokens(bare)[:, rows]
        yield Output(label, actual, sums)
    backend.linear(x, matrix, out, bias, residual, relu)
    yield Output(label, sample.tokens(out)[:, rows], expected)
