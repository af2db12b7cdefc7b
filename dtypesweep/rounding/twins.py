"""Runs a branch of the master and of the rounded model at once, as far as a matrix.

Their tokens are one batch, of which the master has the first half. So the blocks need know nothing
of it, and the matrices that are still to be rounded need only be mounted as the master's.
"""

from collections.abc import Collection

from dtypesweep.backends.operators import Matrix, OperatorProxy, Tensor
from dtypesweep.models.mounted import MountedWeights

# The master's, and the rounded model's.
Pair = tuple[Tensor, Tensor]


class Reached(Exception):
    """The rest of the branch need not run."""


def halves(x: Tensor) -> Pair:
    return x[: x.shape[0] // 2, :], x[x.shape[0] // 2 :, :]


class Twins(OperatorProxy):
    """Notes the inputs of the first matrix that is not among the `earlier`, rounded ones."""

    inputs: Pair

    def __init__(
        self,
        master: MountedWeights,
        rounded: MountedWeights,
        earlier: Collection[str],
        stops: bool,
    ) -> None:
        super().__init__(master.backend)
        self._master, self._rounded, self._earlier, self._stops = master, rounded, earlier, stops

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> None:
        ops, name, inputs = self._inner, self._master.origin(matrix).master.name, halves(x)
        if name in self._earlier:
            ops.linear(inputs[0], matrix, halves(out)[0], bias)
            taken = self._rounded.rounded_inputs(ops, inputs[1], name)
            ops.linear(taken, self._rounded.matrices[name], halves(out)[1], bias)
            return
        self.inputs = inputs
        if self._stops:
            raise Reached
        ops.linear(x, matrix, out, bias, residual)
