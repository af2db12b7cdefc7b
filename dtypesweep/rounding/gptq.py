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

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.calibration import SPAN, Batch, Columns
from dtypesweep.backends.operators import ALL, Tensor
from dtypesweep.formats.codec import Encoded, MatrixSource
from dtypesweep.formats.elements import Element
from dtypesweep.formats.scalings import Scales
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import row_blocks, spans, thread_map
from dtypesweep.rounding.curvature import STRETCH, Curvature, empty_batch, upload_columns

_REFINEMENTS = 2
# A weight as it came, and in `Columns` with its pull, its error and its code.
_BYTES_A_WEIGHT = 5 * 4


def matrices_at_once(backend: Backend, rows: int, columns: int) -> int:
    """Counts those that fit in a batch, with their Hessians and the factors of those."""
    return max(1, backend.rounding_bytes // (_BYTES_A_WEIGHT * rows * columns + 8 * columns**2))


def _round_in_passes(
    backend: Backend, element: Element, every: Columns[Tensor], factor: Batch[Tensor]
) -> None:
    """Errors reach the rest of their stretch after each span, and all else after the stretch."""
    ops, hessian = backend.calibration, every.coupling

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
                    codes=every.codes[span, ALL],
                )
                ops.round_columns(element, own)
                spread(span, stretch, coupling, is_last)
            spread(stretch, slice(0, hessian.height), coupling, is_last)


def _upload_scales(
    backend: Backend, storage: Storage, stored: Sequence[Scales], rows: slice
) -> tuple[Batch[Tensor], Batch[Tensor] | None]:
    """Gives these rows' scales and offsets in float32, with a row for each group."""

    def affine(member: int, block: slice) -> list[Array]:
        scales = stored[member]
        own = scales if storage.scale == "tensor" else scales.of_rows(rows).of_rows(block)
        return [part.T for part in storage.scaling.affine(storage.element, own) if part is not None]

    first, height = affine(0, slice(0, 1)), rows.stop - rows.start
    parts = [np.empty((len(stored), len(part), height), np.float32) for part in first]

    def fill(task: tuple[int, slice]) -> None:
        for part, values in zip(parts, affine(*task), strict=True):
            part[task[0], :, task[1]] = values

    thread_map(fill, [*itertools.product(range(len(stored)), row_blocks(height, len(first[0])))])
    scales, *offsets = (Batch(backend.upload(p.reshape(-1, height)), len(stored)) for p in parts)
    return scales, offsets[0] if offsets else None


def _round_rows(
    backend: Backend,
    sources: Sequence[MatrixSource],
    storage: Storage,
    curvature: Curvature,
    stored: Sequence[Scales],
    rows: slice,
) -> list[Array]:
    """Gives each matrix's codes for these rows, as a bit stream."""
    ops, order, (count, width) = backend.calibration, curvature.order, curvature.order.shape
    shape = count, width, rows.stop - rows.start
    weights, pulls, errors, codes = (empty_batch(backend, *shape) for _ in range(4))
    backend.zero(pulls.whole)
    backend.zero(errors.whole)
    ids = upload_columns(backend, order)
    for i, source in enumerate(sources):
        ops.take_columns(ops.fetch(source, rows), ids.member(i), storage.limit, weights.member(i))
    scales, offsets = _upload_scales(backend, storage, stored, rows)
    every = Columns(
        coupling=curvature.hessian,
        groups=upload_columns(backend, order // storage.group_width(width)),
        scales=scales,
        offsets=offsets,
        weights=weights,
        pulls=pulls,
        errors=errors,
        codes=codes,
    )
    places = upload_columns(backend, np.argsort(order).astype(np.int32))
    _round_in_passes(backend, storage.element, every, curvature.factor)
    bits = storage.dtype.bits
    return [ops.pack_codes(codes.member(i), places.member(i), bits) for i in range(count)]


def round_compensated(
    backend: Backend, sources: Sequence[MatrixSource], storage: Storage, curvature: Curvature
) -> list[Encoded]:
    """Rounds matrices of one shape together, each as it would be alone.

    Scales are fixed first, so each result is as plain a matrix of its dtype as any other.
    """
    shape, stored, blocks = sources[0].shape, [], []
    with backend.scope():
        for source, importance in zip(sources, curvature.importance, strict=True):
            backend.calibration.hold(source)
            stored.append(backend.fit_scales(source, storage, importance))
        at_once = backend.rounding_bytes // _BYTES_A_WEIGHT // len(sources)
        for rows in row_blocks(*shape, at_once):
            # Again, since a device that runs short of memory drops what it had kept.
            for source in sources:
                backend.calibration.hold(source)
            with backend.scope():
                blocks.append(_round_rows(backend, sources, storage, curvature, stored, rows))
    streams = (
        np.concatenate(parts) if parts[1:] else parts[0] for parts in zip(*blocks, strict=True)
    )
    return [
        Encoded(storage, shape, stream, scales.words, scales.offsets, scales.tensor_scale)
        for stream, scales in zip(streams, stored, strict=True)
    ]
