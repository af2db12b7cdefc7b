"""Calibration's operators in NumPy."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dtypesweep.arrays import Array
from dtypesweep.backends.calibration import Batch, Columns, GenericCalibrationOperators
from dtypesweep.formats.codebooks import VECTOR, Codebook
from dtypesweep.formats.codec import MatrixSource
from dtypesweep.formats.elements import Element
from dtypesweep.formats.packing import pack
from dtypesweep.formats.search import reciprocal
from dtypesweep.parallel import row_blocks, spans, thread_map


def _draw(logits: Array, uniform: Array) -> Array:
    with np.errstate(all="ignore"):
        weights = np.exp(logits - logits.max(1, keepdims=True))
    mass = np.cumsum(weights, axis=1, dtype=np.float64)
    drawn = np.count_nonzero(mass[:, :-1] <= uniform * mass[:, -1:], axis=1)
    return np.where(np.isfinite(logits).all(1), drawn, -1)


def _round_member(element: Element, columns: Columns[Array], index: int) -> None:
    coupling, groups = columns.coupling.member(index), columns.groups.member(index).view(np.int32)
    scales = columns.scales.member(index)[groups[:, 0]]
    offsets = np.zeros_like(scales)
    if columns.offsets:
        offsets = columns.offsets.member(index)[groups[:, 0]]
    weights, pulls = columns.weights.member(index), columns.pulls.member(index)
    errors, codes = columns.errors.member(index), columns.codes.member(index).view(np.int32)
    shifted, inverses, levels = weights - offsets, reciprocal(scales), np.empty_like(scales)
    for j in range(len(weights)):
        errors[j] = 0
        target = shifted[j] + (pulls[j] + coupling[:, j] @ errors) / coupling[j, j]
        levels[j] = element.nearest_levels(target * inverses[j])
        errors[j] = weights[j] - (levels[j] * scales[j] + offsets[j])
    codes[:], pulls[:] = element.nearest(levels), 0


def _round_member_by_vectors(
    book: Codebook, columns: Columns[Array], index: int, is_first_pass: bool
) -> None:
    coupling, groups = columns.coupling.member(index), columns.groups.member(index).view(np.int32)
    weights, pulls = columns.weights.member(index), columns.pulls.member(index)
    errors, codes = columns.errors.member(index), columns.codes.member(index).view(np.uint32)
    for own, code in zip(spans(len(weights), VECTOR), codes, strict=True):
        scale, corner = columns.scales.member(index)[groups[own.start, 0]], coupling[own, own]
        before, moved, errors[own] = errors[own].copy(), errors[own].copy(), 0
        outside = pulls[own] + coupling[:, own].T @ errors
        for j in range(VECTOR):
            moved[j] -= (outside[j] + corner[:, j] @ moved) / corner[j, j]
        targets, costs = (weights[own] - moved).T, corner.diagonal() ** (1 + is_first_pass)
        found = book.nearest_codes(np.abs(targets * reciprocal(scale)[:, None]), targets < 0, costs)
        after = weights[own] - book.vectors(found).T * scale
        losses = [(each * (corner.T @ each + 2 * outside)).sum(0) for each in (after, before)]
        is_taken = is_first_pass | (losses[0] < losses[1])
        errors[own], code[:] = np.where(is_taken, after, before), np.where(is_taken, found, code)
    pulls[:] = 0


class NumpyCalibration(GenericCalibrationOperators[Array]):
    def fetch(self, source: MatrixSource, rows: slice) -> Array:
        return source.read(rows)

    def diagonal(self, square: Array) -> Array:
        return as_strided(square, (len(square), 1), (sum(square.strides), square.itemsize))

    def draw_tokens(self, logits: Array, barred: Array, uniform: Array) -> Array:
        tokens = barred.view(np.int32)
        logits[np.nonzero(tokens >= 0)[0], tokens[tokens >= 0]] = np.finfo(np.float32).min
        blocks = row_blocks(*logits.shape)
        return np.concatenate(thread_map(lambda rows: _draw(logits[rows], uniform[rows]), blocks))

    def column_sums(self, x: Array, other: Array | None) -> Array:
        with np.errstate(all="ignore"):
            gaps = x if other is None else x - other
            return np.array([np.square(gaps, dtype=np.float64).sum(0), np.abs(gaps).max(0)])

    def gram(
        self, left: Batch[Array], right: Batch[Array], out: Batch[Array], factor: float = 1.0
    ) -> None:
        for index in range(out.count):
            sums = left.member(index).T @ right.member(index)
            out.member(index)[:] += sums if factor == 1 else np.float32(factor) * sums

    def factor_rows(self, squares: Batch[Array], count: int, least_pivot: float) -> None:
        for square in map(squares.member, range(squares.count)):
            for j in range(len(square) - 1, len(square) - 1 - count, -1):
                left = square[j, : j + 1] - square[j + 1 :, j] @ square[j + 1 :, : j + 1]
                left[j] = max(left[j], least_pivot)
                square[j, : j + 1] = square[: j + 1, j] = left / np.sqrt(left[j])

    def take_columns(self, x: Array, ids: Array, limit: float, out: Array) -> None:
        def take(rows: slice) -> None:
            out[:, rows] = np.clip(x[rows], -limit, limit).take(ids.view(np.int32)[:, 0], 1).T

        thread_map(take, row_blocks(*x.shape))

    def round_columns(self, element: Element, columns: Columns[Array]) -> None:
        with np.errstate(over="ignore"):
            for index in range(columns.weights.count):
                _round_member(element, columns, index)

    def round_vectors(self, book: Codebook, columns: Columns[Array], is_first_pass: bool) -> None:
        for index in range(columns.weights.count):
            _round_member_by_vectors(book, columns, index, is_first_pass)

    def pack_codes(self, codes: Array, places: Array, bits: int) -> Array:
        def pack_rows(rows: slice) -> Array:
            narrow = codes.view(np.int32)[:, rows].astype("u1" if bits <= 8 else "<u2")
            return pack(narrow.take(places.view(np.int32)[:, 0], 0).T, bits)

        return np.concatenate(thread_map(pack_rows, row_blocks(codes.shape[1], len(codes))))
