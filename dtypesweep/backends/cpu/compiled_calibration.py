"""Calibration's operators with the CPU's compiled kernels."""

import math
from collections.abc import Callable

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.calibration import SPAN, Batch, Columns
from dtypesweep.backends.cpu import variants
from dtypesweep.backends.cpu.calibration import NumpyCalibration
from dtypesweep.backends.cpu.launches import Operand, Pointer
from dtypesweep.backends.cpu.tiles import LANES, PANEL_DEPTH, PANEL_LANES, PANEL_VECTORS, vectors
from dtypesweep.formats.codebooks import Codebook
from dtypesweep.formats.elements import Element

# The rows of `gram`'s outputs that share a panel.
_GRAM_HEIGHT = 240


def _fields(*batches: Batch[Array] | None) -> list[Operand]:
    """Gives the kernels' `Batch` for each."""
    fields: list[Operand] = []
    for batch in batches:
        step = batch.height * batch.whole.strides[0] // 4 if batch else 0
        fields += batch.member(0) if batch else None, step
    return fields


class CompiledCalibration(NumpyCalibration):
    """What only moves numbers about is left to NumPy."""

    def __init__(self, launch: Callable[..., None]) -> None:
        self._launch = launch

    def draw_tokens(self, logits: Array, barred: Array, uniform: Array) -> Array:
        tokens, columns = np.empty(len(logits), np.int32), logits.shape[1]
        operands = logits, columns, barred, barred.shape[1], uniform, Pointer(tokens)
        how = {"tasks": len(tokens), "cost": 64 * columns, "scratch": vectors(columns)}
        self._launch(variants.CALIBRATION, "draw_tokens", *operands, **how)
        return tokens

    def column_sums(self, x: Array, other: Array | None) -> Array:
        sums = np.empty((2, x.shape[1]))
        how = {"tasks": math.ceil(x.shape[1] / PANEL_LANES), "cost": 16 * PANEL_LANES * len(x)}
        self._launch(variants.CALIBRATION, "column_sums", x, other, *x.shape, Pointer(sums), **how)
        return sums

    def gram(
        self, left: Batch[Array], right: Batch[Array], out: Batch[Array], factor: float = 1.0
    ) -> None:
        tokens, (rows, columns) = left.shape[0], out.shape
        sizes = left is right, tokens, rows, columns, _GRAM_HEIGHT
        self._launch(
            variants.CALIBRATION,
            "gram",
            *(*_fields(left, right, out), float(factor), *sizes),
            tasks=out.count * math.ceil(rows / _GRAM_HEIGHT) * math.ceil(columns / PANEL_LANES),
            cost=tokens * min(rows, _GRAM_HEIGHT) * PANEL_LANES,
            scratch=(PANEL_DEPTH + _GRAM_HEIGHT) * PANEL_VECTORS
            + PANEL_DEPTH * (vectors(_GRAM_HEIGHT) + 1),
        )

    def factor_rows(self, squares: Batch[Array], count: int, least_pivot: float) -> None:
        size, cost = squares.shape[0], LANES * count**2
        operands = *_fields(squares), size, count
        how = {"tasks": squares.count, "cost": count * cost}
        self._launch(variants.CALIBRATION, "factor_corner", *operands, float(least_pivot), **how)
        how = {"tasks": squares.count * vectors(size - count), "cost": 4 * cost, "scratch": SPAN}
        self._launch(variants.CALIBRATION, "factor_rows", *operands, **how)

    def round_columns(self, element: Element, columns: Columns[Array]) -> None:
        count, rows = columns.weights.shape
        self._launch(
            variants.round_columns(element),
            "round_columns",
            *(*_fields(*columns.operands()), count, rows),
            tasks=columns.weights.count * math.ceil(rows / PANEL_LANES),
            cost=4 * PANEL_LANES * count**2,
            scratch=PANEL_VECTORS * count,
        )

    def round_vectors(self, book: Codebook, columns: Columns[Array], is_first_pass: bool) -> None:
        count, rows = columns.weights.shape
        self._launch(
            variants.round_columns(book),
            "round_vectors",
            *(*_fields(*columns.operands()), count, rows, is_first_pass),
            tasks=columns.weights.count * vectors(rows),
            cost=2 * LANES * count * book.entries,
            scratch=count,
        )
