"""The backend's operators, with a look at the inputs of every matrix."""

from typing import Any

from dtypesweep.backends.operators import Matrix, OperatorProxy, Tensor
from dtypesweep.models.mounted import MountedWeights


class InputTap(OperatorProxy):
    takes_stacks = False

    def __init__(self, weights: MountedWeights) -> None:
        OperatorProxy.__init__(self, weights.backend)
        self._weights = weights

    def add(self, name: str, x: Tensor) -> None:
        raise NotImplementedError

    def linear(self, x: Tensor, matrix: Matrix, *others: Any, **named: Any) -> None:
        self.add(self._weights.origin(matrix).master.name, x)
        self._inner.linear(x, matrix, *others, **named)
