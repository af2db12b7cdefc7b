"""Changes a matrix, before it is rounded, to make up for the errors of those before it.

With X̃ the rounded model's inputs and H = X̃ᵀ X̃, the Z that best gives errors E as X̃ Z is H⁻¹ X̃ᵀ E.
If E is in the matrix's outputs, it becomes W + Zᵀ, and if in its inputs, W + W Zᵀ.
"""

import numpy as np

from dtypesweep.backends.base import Backend
from dtypesweep.backends.calibration import Batch, Resident
from dtypesweep.backends.operators import Tensor
from dtypesweep.formats.codec import MatrixSource
from dtypesweep.formats.elements import LARGEST_FLOAT32
from dtypesweep.rounding.curvature import Curvature
from dtypesweep.rounding.triangular import Triangle


def _transposed(backend: Backend, x: Tensor, out: Tensor) -> None:
    in_order = backend.upload(np.arange(x.shape[1], dtype=np.int32)[:, None])
    backend.calibration.take_columns(x, in_order, LARGEST_FLOAT32, out)


class ErrorSums:
    """X̃ᵀ E, over each half of the tokens. Where the halves disagree, they show only chance."""

    def __init__(self, backend: Backend, inputs: int, errors: int) -> None:
        self._backend = backend
        self.halves = backend.empty(inputs, errors), backend.empty(inputs, errors)
        for sums in self.halves:
            backend.zero(sums)

    def add(self, x: Tensor, errors: Tensor) -> None:
        middle = x.shape[0] // 2
        for rows, sums in zip((slice(0, middle), slice(middle, None)), self.halves, strict=True):
            self._backend.calibration.coarse_gram(x[rows, :], errors[rows, :], sums)


class Correction:
    """It overwrites the sums, and lasts until the scope ends."""

    def __init__(
        self, backend: Backend, sums: ErrorSums, curvature: Curvature, is_of_outputs: bool
    ) -> None:
        self._backend, self._is_of_outputs = backend, is_of_outputs
        (total, chance), (order,) = sums.halves, curvature.order
        # The halves' sum, and then their difference.
        backend.scale_add(chance, 1, total, total)
        backend.scale_add(chance, -2, total, chance)
        triangle = Triangle(backend, curvature.factor)
        ids, spare = backend.upload(order[:, None]), backend.empty(*total.shape)
        # The squared error that a fit to each would remove.
        gains = []
        for part in total, chance:
            backend.take_rows(part, ids, spare)
            triangle.solve(spare, part)
            gains.append(backend.calibration.column_sums(part, None)[0].sum())
        # Only this share of what it gains on these tokens would it gain on others too.
        share = float(1 - gains[1] / gains[0]) if gains[1] < gains[0] else 0.0
        self._factor = share / curvature.units.item()
        triangle.solve_transposed(total, spare)
        backend.take_rows(spare, backend.upload(np.argsort(order).astype(np.int32)[:, None]), total)
        self._change = backend.empty(*total.shape[::-1])
        _transposed(backend, total, self._change)

    def of(self, source: MatrixSource) -> MatrixSource:
        backend, ops, (rows, columns) = self._backend, self._backend.calibration, source.shape
        if not self._factor:
            return source
        corrected = backend.empty(rows, columns)
        backend.copy(ops.fetch(source, slice(0, rows)), corrected)
        if self._is_of_outputs:
            backend.scale_add(self._change, self._factor, corrected, corrected)
        else:
            with backend.scope():
                _transposed(backend, corrected, by_column := backend.empty(columns, rows))
                ops.gram(Batch(by_column), Batch(self._change), Batch(corrected), self._factor)
        return Resident(source, corrected, backend.read)
