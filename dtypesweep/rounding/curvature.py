"""What the inputs of a batch of matrices say about rounding them: their Hessians, factored."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.calibration import SPAN, Batch
from dtypesweep.backends.operators import Tensor
from dtypesweep.formats.elements import LARGEST_FLOAT32
from dtypesweep.parallel import spans

# The share of H's mean diagonal that is added to it, so that rare inputs are not ignored.
_DAMPING = 0.03
# A Hessian below this is taken for zeros, and its matrix is rounded with no compensation.
_LEAST_MEAN = 1e-30
# A product over one span would be bound by memory, so what lies further off waits for a stretch.
STRETCH = 8 * SPAN


def empty_batch(backend: Backend, count: int, rows: int, columns: int) -> Batch[Tensor]:
    return Batch(backend.empty(count * rows, columns), count)


def upload_columns(backend: Backend, vectors: Array) -> Batch[Tensor]:
    """Makes each row a member of one column. They are float32 or int32."""
    return Batch(backend.upload(vectors.reshape(-1, 1)), len(vectors))


def read_diagonals(backend: Backend, squares: Batch[Tensor]) -> Array:
    with backend.scope():
        diagonals = empty_batch(backend, squares.count, squares.height, 1)
        for i in range(squares.count):
            backend.copy(backend.calibration.diagonal(squares.member(i)), diagonals.member(i))
        return backend.read(diagonals.whole).reshape(squares.count, -1)


def _factor(backend: Backend, squares: Batch[Tensor]) -> None:
    """Cholesky's method from the last column back: H = U Uᵀ, with U left in the upper triangle."""
    ops = backend.calibration
    for stretch in reversed(spans(squares.height, STRETCH)):
        for span in reversed(spans(stretch.stop, SPAN, stretch.start)):
            up_to, earlier = slice(0, span.stop), slice(0, span.start)
            # No pivot is truly below the damping, but float32's errors could take one there.
            ops.factor_rows(squares[up_to, up_to], span.stop - span.start, _DAMPING)
            near = slice(stretch.start, span.start)
            ops.gram(squares[span, near], squares[span, earlier], squares[near, earlier], -1)
        earlier = slice(0, stretch.start)
        rows = squares[stretch, earlier]
        ops.gram(rows, rows, squares[earlier, earlier], -1)


@dataclass(frozen=True)
class Curvature:
    """Each array has a row for each member of the batch."""

    # The columns, from the one that matters most. The next two are in this order.
    order: Array
    # H, damped, and in units of its mean diagonal; and its factor U.
    hessian: Batch[Tensor]
    factor: Batch[Tensor]
    # What a squared error costs in each column, with no compensation and with it.
    plain_cost: Array
    compensated_cost: Array

    @classmethod
    def of(cls, backend: Backend, sums: Batch[Tensor], diagonals: Array) -> Self:
        """Overwrites `sums`, and uses `diagonals` for theirs. It lasts until the scope ends."""
        ops, (count, width) = backend.calibration, diagonals.shape
        means = diagonals.mean(1, np.float64, keepdims=True)
        means[means < _LEAST_MEAN] = 1
        plain_cost = (diagonals / means + _DAMPING).astype(np.float32)
        order = np.argsort(-diagonals, kind="stable").astype(np.int32)
        hessian, factor = sums, empty_batch(backend, count, width, width)
        ids = upload_columns(backend, order)
        damped = upload_columns(backend, np.take_along_axis(plain_cost, order, 1))
        for i in range(count):
            own, between = hessian.member(i), factor.member(i)
            ops.take_columns(own, ids.member(i), LARGEST_FLOAT32, between)
            ops.take_columns(between, ids.member(i), LARGEST_FLOAT32, own)
            backend.scale_add(own, 1 / means[i].item(), None, own)
            backend.copy(damped.member(i), ops.diagonal(own))
        backend.copy(hessian.whole, factor.whole)
        _factor(backend, factor)
        compensated_cost = np.empty_like(plain_cost)
        np.put_along_axis(compensated_cost, order, read_diagonals(backend, factor) ** 2, 1)
        return cls(order, hessian, factor, plain_cost, compensated_cost)

    def members(self, which: slice) -> Self:
        squares = self.hessian.members(which), self.factor.members(which)
        costs = self.plain_cost[which], self.compensated_cost[which]
        return type(self)(self.order[which], *squares, *costs)

    @property
    def importance(self) -> Array:
        """Weighs the search for scales. Compensation spares small errors, but not clipped ones."""
        between: Array = np.sqrt(self.plain_cost * self.compensated_cost)
        return between
