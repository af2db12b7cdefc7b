"""Rounding that compensates its own errors (GPTQ, arXiv 2210.17323).

Columns are rounded one at a time, and each is first moved to make up for the errors before it. This
is GPTQ in the form of LDLQ (arXiv 2307.13304), which needs no inverse: with H = U D Uᵀ and U unit
upper triangular, column j is moved by Σ error[i] × U[i, j], and its own error then costs D[j].

Each column is then rounded again, to what is best given all the others, which can only lower the
error.
"""

from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Encode
from dtypesweep.formats.codec import Encoded, MatrixSource, assemble, scales_of
from dtypesweep.formats.elements import Element
from dtypesweep.formats.scalings import Scales
from dtypesweep.formats.search import reciprocal
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import row_blocks, spans, thread_map

# The share of H's mean diagonal that is added to it, so that rare inputs are not ignored.
_DAMPING = 0.03
_REFINEMENTS = 2
# Errors reach later columns through a matrix product for each span, and for each span within it.
_SPANS = 256, 16, 1
_WEIGHTS_AT_ONCE = 1 << 25


def _factor(hessian: Array) -> Array:
    """Gives the lower triangular R with H = Rᵀ R: Cholesky's factor, from the last column back.

    NumPy's own is in float64, and would take most of a large model's time, so it does only spans.
    """
    factor = np.zeros_like(hessian)
    for span in reversed(spans(len(hessian), _SPANS[0])):
        later, up_to = factor[span.stop :], slice(0, span.stop)
        left = hessian[span, up_to] - later[:, span].T @ later[:, up_to]
        upper = np.linalg.cholesky(left[:, span][::-1, ::-1])[::-1, ::-1]
        factor[span, up_to] = np.linalg.inv(upper) @ left
        factor[span, span] = upper.T
    return factor


@dataclass(frozen=True)
class Curvature:
    """What the inputs of one matrix say about rounding it."""

    # The columns, from the one that matters most. The next two are in this order.
    order: Array
    # Uᵀ: row j holds what column j takes from each earlier column's error.
    feedback: Array
    # H, with each row divided by its diagonal: the same, once all the other columns are rounded.
    coupling: Array
    # What a squared error costs in each column, with no compensation and with it.
    plain_cost: Array
    compensated_cost: Array

    @classmethod
    def of(cls, hessian: Array) -> "Curvature":
        diagonal = hessian.diagonal()
        mean = np.float32(diagonal.mean(dtype=np.float64) or 1)
        plain_cost = diagonal / mean + np.float32(_DAMPING)
        order, damped = np.argsort(-diagonal, kind="stable"), np.empty_like(hessian)

        def reorder(rows: slice) -> None:
            damped[rows] = hessian[order[rows]].take(order, 1) / mean

        thread_map(reorder, row_blocks(*hessian.shape))
        np.fill_diagonal(damped, plain_cost[order])
        factor, compensated_cost = _factor(damped), np.empty_like(plain_cost)
        compensated_cost[order] = (pivots := factor.diagonal().copy()) ** 2
        factor /= pivots[:, None]
        damped /= plain_cost[order, None]
        return cls(order, factor, damped, plain_cost, compensated_cost)

    @property
    def importance(self) -> Array:
        """Weighs the search for scales. Compensation spares small errors, but not clipped ones."""
        between: Array = np.sqrt(self.plain_cost * self.compensated_cost)
        return between


class _Rounder:
    """Holds some rows of a matrix, transposed: a row for each column, in the order of rounding."""

    def __init__(
        self, element: Element, scales: Array, offsets: Array | None, groups: Array, weights: Array
    ) -> None:
        self._element, self._groups = element, groups.tolist()
        self._scales, self._inverses, self._offsets = scales, reciprocal(scales), offsets
        self.levels = np.empty_like(weights)
        # What the levels stand for, or before the first pass, the weights themselves.
        self.values = weights.copy()

    def round_all(self, targets: Array, feedback: Array) -> None:
        """Each column's target also takes `feedback` × how far the earlier ones have moved."""
        moved = np.empty_like(targets)

        def round_span(span: slice, width: int, *narrower: int) -> None:
            for part in spans(span.stop, width, span.start):
                if part.start > span.start:
                    done = slice(span.start, part.start)
                    targets[part] += feedback[part, done] @ moved[done]
                if narrower:
                    round_span(part, *narrower)
                else:
                    self._round_column(part.start, targets[part.start], moved[part.start])

        round_span(slice(0, len(targets)), *_SPANS)

    def _round_column(self, column: int, target: Array, moved: Array) -> None:
        group = self._groups[column]
        if self._offsets is not None:
            target -= self._offsets[group]
        target *= self._inverses[group]
        self.levels[column] = levels = self._element.nearest_levels(target)
        value = levels * self._scales[group]
        if self._offsets is not None:
            value += self._offsets[group]
        np.subtract(self.values[column], value, out=moved)
        self.values[column] = value


def _compensated_codes(
    weights: Array, storage: Storage, stored: Scales, curvature: Curvature
) -> Array:
    element, order = storage.element, curvature.order
    affine = storage.scaling.affine(element, stored)
    scales, offsets = (None if part is None else part.T.copy() for part in affine)
    assert scales is not None
    limit = storage.scaling.limit(element)
    by_column = np.empty(weights.shape[::-1], np.float32)

    def transpose(rows: slice) -> None:
        by_column[:, rows] = np.clip(weights[rows], -limit, limit).take(order, 1).T

    thread_map(transpose, row_blocks(*weights.shape))
    groups = order // storage.group_width(len(order))
    rounder = _Rounder(element, scales, offsets, groups, by_column)
    with np.errstate(over="ignore"):
        rounder.round_all(by_column.copy(), curvature.feedback)
        for _ in range(_REFINEMENTS):
            targets = rounder.values + curvature.coupling @ (by_column - rounder.values)
            rounder.round_all(targets, curvature.coupling)
    blocks = row_blocks(len(by_column), len(weights))
    codes = np.vstack(thread_map(lambda block: element.nearest(rounder.levels[block]), blocks))
    return codes.take(np.argsort(order), 0).T


def round_compensated(
    encode: Encode, source: MatrixSource, storage: Storage, curvature: Curvature | None
) -> Encoded:
    """Scales are fixed first, so the result is as plain a matrix of its dtype as any other."""
    if curvature is None:
        return encode(source, storage, None)
    uncompensated = encode(source, storage, curvature.importance)
    codes = np.empty(source.shape, storage.element.code_type)
    for block in row_blocks(*source.shape, _WEIGHTS_AT_ONCE):
        stored = scales_of(uncompensated, block)
        codes[block] = _compensated_codes(source.read(block), storage, stored, curvature)
    shape = source.shape
    return assemble(storage, shape, lambda rows: (codes[rows], scales_of(uncompensated, rows)))
