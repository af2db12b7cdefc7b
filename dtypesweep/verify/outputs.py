"""The guarded memory that a check runs in, and how its outputs are judged."""

from dataclasses import dataclass, field

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Tensor
from dtypesweep.reference.operators import TOLERANCE, relative_error

_SENTINEL = np.float32(-7.25e-13)
# An odd margin also takes every row off its alignment.
_INSIDE = slice(1, -1), slice(3, -3)


@dataclass(frozen=True)
class Output:
    """An output is judged by its norm, or if `exact`, bit for bit (NaN matches NaN)."""

    label: str
    actual: Array
    expected: Array
    tolerance: float = TOLERANCE
    exact: bool = False
    each_row: bool = False

    def judge(self) -> tuple[float, tuple[int, ...] | None]:
        """Gives the error, and the first bad index if it fails."""
        with np.errstate(all="ignore"):
            gap = np.abs(self.actual.astype(np.float64) - self.expected)
            gap[np.isnan(gap)] = np.inf
            error, bad = self._by_element(gap) if self.exact else self._by_norm(gap)
        return error, tuple(np.argwhere(bad)[0].tolist()) if bad.any() else None

    def error(self) -> float:
        pairs = zip(self.actual, self.expected, strict=True) if self.each_row else None
        return max(relative_error(*pair) for pair in pairs or [(self.actual, self.expected)])

    def _by_norm(self, gap: Array) -> tuple[float, Array]:
        error = self.error()
        if error <= self.tolerance:
            return error, np.zeros(1, bool)
        axis = -1 if self.each_row else None
        typical = np.sqrt(np.mean(np.square(self.expected, dtype="f8"), axis, keepdims=True))
        # The largest gap is always bad, so that a failure always has an index.
        allowed = np.fmin(self.tolerance * np.where(typical > 0, typical, 1), gap.max())
        return error, gap >= allowed

    def _by_element(self, gap: Array) -> tuple[float, Array]:
        actual, expected = self.actual, self.expected
        same = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
        same |= np.isnan(actual) & np.isnan(expected)
        size = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
        return float(np.where(same, 0, gap).max() / size), ~same


@dataclass
class GuardedMemory:
    """Hands out tensors with a margin all round: NaN for inputs, and sentinels for outputs."""

    backend: Backend
    _outputs: list[Tensor] = field(default_factory=list)

    def _framed(self, values: Array, margin: np.float32) -> Tensor:
        frame = np.full((values.shape[0] + 2, values.shape[1] + 6), margin)
        frame[_INSIDE] = values
        return self.backend.upload(frame)

    def input(self, values: Array) -> Tensor:
        return self._framed(values, np.float32("nan"))[_INSIDE]

    def optional_input(self, values: Array | None) -> Tensor | None:
        return None if values is None else self.input(values)

    def state(self, values: Array) -> Tensor:
        """Makes a tensor that is read and also written."""
        self._outputs.append(self._framed(values, _SENTINEL))
        return self._outputs[-1][_INSIDE]

    def output(self, rows: int, columns: int) -> Tensor:
        return self.state(np.full((rows, columns), np.nan))

    def margins(self) -> list[Output]:
        outputs = []
        for index, frame in enumerate(map(self.backend.read, self._outputs)):
            frame[_INSIDE] = _SENTINEL
            label = f"sentinels {index} (a margin of 1 row and 3 columns)"
            outputs.append(Output(label, frame, np.full_like(frame, _SENTINEL), exact=True))
        return outputs
