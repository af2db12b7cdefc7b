"""What an error costs in each of a matrix's columns, which is all that predictions need of H."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dtypesweep.arrays import Array

# The share of H's mean diagonal that is added to it, so that rare inputs are not ignored.
DAMPING = 0.03


@dataclass(frozen=True)
class Costs:
    """Of a squared error, with no compensation and with it, in units of H's mean diagonal.

    The last axis is the columns.
    """

    plain: Array
    compensated: Array

    def __getitem__(self, members: int | slice) -> Self:
        return type(self)(self.plain[members], self.compensated[members])

    @property
    def squares(self) -> Array:
        """Gives H's diagonal with no damping."""
        undamped: Array = np.maximum(self.plain - np.float32(DAMPING), 0)
        return undamped

    @property
    def importance(self) -> Array:
        """Weighs the search for scales. Compensation spares small errors, but not clipped ones."""
        between: Array = np.sqrt(self.plain * self.compensated)
        return between

    def with_scaled_columns(self, factors: Array) -> Self:
        """Estimates them for inputs over these factors, as if compensation spared as much."""
        squares = self.squares / factors**2
        plain = squares / (squares.mean() or 1) + np.float32(DAMPING)
        return type(self)(plain, plain * self.compensated / self.plain)
