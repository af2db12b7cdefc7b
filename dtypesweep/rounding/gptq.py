"""Rounding that compensates its own errors (GPTQ, arXiv 2210.17323), on a backend.

Columns are rounded one at a time, and each is first moved to make up for the errors before it. This
is GPTQ in the form of LDLQ (arXiv 2307.13304), which needs no inverse: with H = U Uᵀ and U upper
triangular, column j is moved by Σ error[i] × U[i, j] / U[j, j], and its own error costs U[j, j]².

Each column is then rounded again, to what is best given all the others, which can only lower the
error. That is the same step with H in the place of U.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dtypesweep.backends.base import Backend
from dtypesweep.backends.calibration import SPAN, Batch, Columns
from dtypesweep.backends.operators import ALL, Tensor
from dtypesweep.formats.codec import Encoded, MatrixSource
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import row_blocks, spans, thread_map
from dtypesweep.rounding.curvature import STRETCH, Curvature, empty_batch, upload_columns
from dtypesweep.rounding.grids import Grid, fit_grid

_REFINEMENTS = 2
# A weight as it came, and in `Columns` with its pull, its error and its code.
_BYTES_A_WEIGHT = 5 * 4


def matrices_at_once(backend: Backend, rows: int, columns: int) -> int:
    """Counts those that fit in a batch, with their Hessians and the factors of those."""
    return max(1, backend.rounding_bytes // (_BYTES_A_WEIGHT * rows * columns + 8 * columns**2))


def _round_in_passes(
    backend: Backend, grid: Grid, every: Columns[Tensor], factor: Batch[Tensor]
) -> None:
    """Errors reach the rest of their stretch after each span, and all else after the stretch."""
    ops, hessian, width = backend.calibration, every.coupling, grid.code_width

    def spread(source: slice, within: slice, coupling: Batch[Tensor], is_last: bool) -> None:
        earlier, later = slice(within.start, source.start), slice(source.stop, within.stop)
        errors = every.errors[source, ALL]
        ops.gram(coupling[source, later], errors, every.pulls[later, ALL])
        if not is_last:
            ops.gram(hessian[source, earlier], errors, every.pulls[earlier, ALL])

    for number in range(1 + _REFINEMENTS):
        coupling, is_last = hessian if number else factor, number == _REFINEMENTS
        for stretch in spans(hessian.height, STRETCH):
            for span in spans(stretch.stop, SPAN, stretch.start):
                own = replace(
                    every,
                    coupling=coupling[span, span],
                    groups=every.groups[span, ALL],
                    weights=every.weights[span, ALL],
                    pulls=every.pulls[span, ALL],
                    errors=every.errors[span, ALL],
                    codes=every.codes[span.start // width : span.stop // width, ALL],
                )
                grid.round(own, is_first_pass=not number)
                spread(span, stretch, coupling, is_last)
            spread(stretch, slice(0, hessian.height), coupling, is_last)


def _upload_scales(
    backend: Backend, grids: Sequence[Grid], rows: slice
) -> tuple[Batch[Tensor], Batch[Tensor] | None]:
    """Gives these rows' scales and offsets, with a row for each group."""
    first, height = grids[0].affine(slice(0, 1)), rows.stop - rows.start
    parts = [np.empty((len(grids), part.shape[1], height), np.float32) for part in first]

    def fill(task: tuple[int, slice]) -> None:
        member, block = task
        found = grids[member].affine(slice(rows.start + block.start, rows.start + block.stop))
        for part, values in zip(parts, found, strict=True):
            part[member, :, block] = values.T

    blocks = row_blocks(height, first[0].shape[1])
    thread_map(fill, [*itertools.product(range(len(grids)), blocks)])
    scales, *offsets = (Batch(backend.upload(p.reshape(-1, height)), len(grids)) for p in parts)
    return scales, offsets[0] if offsets else None


def _round_rows(
    backend: Backend,
    sources: Sequence[MatrixSource],
    grids: Sequence[Grid],
    curvature: Curvature,
    rows: slice,
) -> None:
    ops, order, (count, width) = backend.calibration, curvature.order, curvature.order.shape
    first, height = grids[0], rows.stop - rows.start
    weights, pulls, errors = (empty_batch(backend, count, width, height) for _ in range(3))
    codes = empty_batch(backend, count, width // first.code_width, height)
    backend.zero(pulls.whole)
    backend.zero(errors.whole)
    ids, limit = upload_columns(backend, order), first.storage.limit
    for i, source in enumerate(sources):
        ops.take_columns(ops.fetch(source, rows), ids.member(i), limit, weights.member(i))
    scales, offsets = _upload_scales(backend, grids, rows)
    every = Columns(
        coupling=curvature.hessian,
        groups=upload_columns(backend, order // first.group_width),
        scales=scales,
        offsets=offsets,
        weights=weights,
        pulls=pulls,
        errors=errors,
        codes=codes,
    )
    places = np.argsort(order[:, :: first.code_width]).astype(np.int32)
    _round_in_passes(backend, first, every, curvature.factor)
    for i, grid in enumerate(grids):
        grid.add_rows(codes.member(i), places[i])


def round_compensated(
    backend: Backend,
    sources: Sequence[MatrixSource],
    storage: Storage,
    curvature: Curvature,
    fitted_to: Sequence[MatrixSource] | None = None,
) -> list[Encoded]:
    """Rounds matrices of one shape together, each as it would be alone.

    Scales are fixed first, so each result is as plain a matrix of its dtype as any other. They
    suit the matrices of `fitted_to`, if there are any.
    """
    grids = []
    with backend.scope():
        for source, importance in zip(
            fitted_to or sources, curvature.costs.importance, strict=True
        ):
            backend.calibration.hold(source)
            grids.append(fit_grid(backend, source, storage, importance))
        curvature = curvature.in_runs(backend, grids[0].code_width)
        at_once = backend.rounding_bytes // _BYTES_A_WEIGHT // len(sources)
        for rows in row_blocks(*sources[0].shape, at_once):
            # Again, since a device that runs short of memory drops what it had kept.
            for source in sources:
                backend.calibration.hold(source)
            with backend.scope():
                _round_rows(backend, sources, grids, curvature, rows)
    return [grid.encoded() for grid in grids]
