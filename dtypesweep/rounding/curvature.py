"""What the inputs of a batch of matrices say about rounding them: their Hessians, factored."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.calibration import SPAN, Batch
from dtypesweep.backends.operators import Tensor
from dtypesweep.formats.elements import LARGEST_FLOAT32
from dtypesweep.parallel import spans
from dtypesweep.rounding.costs import DAMPING, Costs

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


def _factor(backend: Backend, hessian: Batch[Tensor], squares: Batch[Tensor]) -> None:
    """Cholesky's method from the last column back: H = U Uᵀ, with U left in the upper triangle."""
    ops = backend.calibration
    backend.copy(hessian.whole, squares.whole)
    for stretch in reversed(spans(squares.height, STRETCH)):
        for span in reversed(spans(stretch.stop, SPAN, stretch.start)):
            up_to, earlier = slice(0, span.stop), slice(0, span.start)
            # No pivot is truly below the damping, but float32's errors could take one there.
            ops.factor_rows(squares[up_to, up_to], span.stop - span.start, DAMPING)
            near = slice(stretch.start, span.start)
            ops.gram(squares[span, near], squares[span, earlier], squares[near, earlier], -1)
        earlier = slice(0, stretch.start)
        rows = squares[stretch, earlier]
        ops.gram(rows, rows, squares[earlier, earlier], -1)


def _reorder(
    backend: Backend,
    squares: Batch[Tensor],
    order: Array,
    between: Batch[Tensor],
    out: Batch[Tensor],
) -> None:
    """Takes rows and columns in this order. `out` may be `squares`."""
    ops, ids = backend.calibration, upload_columns(backend, order.astype(np.int32))
    for i in range(squares.count):
        ops.take_columns(squares.member(i), ids.member(i), LARGEST_FLOAT32, between.member(i))
        ops.take_columns(between.member(i), ids.member(i), LARGEST_FLOAT32, out.member(i))


@dataclass(frozen=True)
class Curvature:
    """Each array has a row for each member of the batch."""

    # The columns, from the one that matters most. The next two are in this order.
    order: Array
    # H, damped, and in `units` of its mean diagonal; and its factor U.
    hessian: Batch[Tensor]
    factor: Batch[Tensor]
    units: Array
    costs: Costs

    @classmethod
    def of(cls, backend: Backend, sums: Batch[Tensor], diagonals: Array) -> Self:
        """Overwrites `sums`, and uses `diagonals` for theirs. It lasts until the scope ends."""
        count, width = diagonals.shape
        units = diagonals.mean(1, np.float64, keepdims=True)
        units[units < _LEAST_MEAN] = 1
        plain_cost = (diagonals / units + DAMPING).astype(np.float32)
        order = np.argsort(-diagonals, kind="stable").astype(np.int32)
        hessian, factor = sums, empty_batch(backend, count, width, width)
        _reorder(backend, sums, order, factor, hessian)
        damped = upload_columns(backend, np.take_along_axis(plain_cost, order, 1))
        for i, own in enumerate(map(hessian.member, range(count))):
            backend.scale_add(own, 1 / units[i].item(), None, own)
            backend.copy(damped.member(i), backend.calibration.diagonal(own))
        _factor(backend, hessian, factor)
        compensated_cost = np.empty_like(plain_cost)
        np.put_along_axis(compensated_cost, order, read_diagonals(backend, factor) ** 2, 1)
        return cls(order, hessian, factor, units, Costs(plain_cost, compensated_cost))

    def in_runs(self, backend: Backend, run: int) -> Self:
        """Gives it in an order that keeps each run of so many columns together, as they lie."""
        if run == 1:
            return self
        count, width = self.order.shape
        firsts = run * np.argsort(-self.costs.plain.reshape(count, -1, run).sum(2), kind="stable")
        order = (firsts[..., None] + np.arange(run)).reshape(count, width).astype(np.int32)
        hessian, factor = (empty_batch(backend, count, width, width) for _ in range(2))
        places = np.take_along_axis(np.argsort(self.order), order, 1)
        _reorder(backend, self.hessian, places, factor, hessian)
        _factor(backend, hessian, factor)
        return replace(self, order=order, hessian=hessian, factor=factor)

    def members(self, which: slice) -> Self:
        squares = self.hessian.members(which), self.factor.members(which)
        return type(self)(self.order[which], *squares, self.units[which], self.costs[which])
