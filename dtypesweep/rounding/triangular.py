"""Solves with a Hessian's factor, by products on the backend and small inverses from the host."""

import numpy as np

from dtypesweep.backends.base import Backend
from dtypesweep.backends.calibration import SPAN, Batch
from dtypesweep.backends.operators import ALL, Tensor
from dtypesweep.parallel import spans
from dtypesweep.rounding.curvature import STRETCH


class Triangle:
    """U, from a square that holds it above the diagonal and its mirror image below."""

    def __init__(self, backend: Backend, square: Batch[Tensor]) -> None:
        self._backend, self._square, size = backend, square, square.height
        corners = backend.empty(size, SPAN)
        for span in spans(size, SPAN):
            backend.copy(square.whole[span, span], corners[span, : span.stop - span.start])
        read, inverses = backend.read(corners), np.zeros((2, size, SPAN), np.float32)
        for span in spans(size, SPAN):
            own = span, slice(0, span.stop - span.start)
            inverses[0][own] = inverse = np.linalg.inv(np.triu(read[own]))
            inverses[1][own] = inverse.T
        self._inverses, self._transposed_inverses = (Batch(backend.upload(k)) for k in inverses)

    def _substitute(self, given: Batch[Tensor], out: Batch[Tensor], step: int) -> None:
        """`step` is 1 to go from the first row to the last, and −1 to go back."""
        ops, square = self._backend.calibration, self._square
        # `gram` transposes its left operand.
        inverses = self._inverses if step > 0 else self._transposed_inverses

        def take_from_rest(solved: slice, within: slice) -> None:
            before, after = slice(within.start, solved.start), slice(solved.stop, within.stop)
            rest = after if step > 0 else before
            ops.gram(square[solved, rest], out[solved, ALL], given[rest, ALL], -1)

        self._backend.zero(out.whole)
        for stretch in spans(square.height, STRETCH)[::step]:
            for span in spans(stretch.stop, SPAN, stretch.start)[::step]:
                ops.gram(inverses[span, : span.stop - span.start], given[span, ALL], out[span, ALL])
                take_from_rest(span, stretch)
            take_from_rest(stretch, slice(0, square.height))

    def solve(self, given: Tensor, out: Tensor) -> None:
        """out = U⁻¹ given, which is overwritten."""
        self._substitute(Batch(given), Batch(out), -1)

    def solve_transposed(self, given: Tensor, out: Tensor) -> None:
        self._substitute(Batch(given), Batch(out), 1)
