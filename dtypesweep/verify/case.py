"""A check, the guarded memory that it runs in, and how its outputs are judged."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Tensor
from dtypesweep.backends.shapes import Shape
from dtypesweep.files import Json
from dtypesweep.formats.registry import DType
from dtypesweep.formats.storage import Storage
from dtypesweep.reference.operators import TOLERANCE, relative_error
from dtypesweep.verify.sampler import Sampler

Arrays = dict[str, Array]

PAST_A_GRID_SIDE = 65537
# Each side of the kernels' spans of 4, 16 and 32 tokens.
LENGTHS = (*range(1, 10), 15, 16, 17, 31, 32, 33, 65)
EXTREME = 100
# Softplus and SiLU are tiny here, and their errors show only when nothing larger is beside them.
FAINT = -16
_SENTINEL = np.float32(-7.25e-13)
# An odd margin also takes every row off its alignment.
_INSIDE = slice(1, -1), slice(3, -3)


class Skipped(Exception):
    """This backend has nothing to check here."""


@dataclass(frozen=True)
class Case:
    """This and its input arrays are all that a check needs. Its values are plain JSON."""

    op: str
    sizes: Json
    dtype: str | None = None
    scale: str | None = None
    kernels: str | None = None

    @property
    def name(self) -> str:
        sizes = (k if v is True else f"{k}={v}" for k, v in self.sizes.items() if v is not False)
        return " ".join(filter(None, [self.op, self.dtype, self.scale, self.kernels, *sizes]))

    @property
    def storage(self) -> Storage:
        return Storage.of(self.dtype or "float32", self.scale or "tensor")

    def take(self, names: str) -> list[int]:
        return [self.sizes[name] for name in names.split()]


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


def normal(random: np.random.Generator, *shape: int) -> Array:
    return random.standard_normal(shape, np.float32)


@dataclass(frozen=True)
class Op:
    """One of `--op`: how a case's inputs are made, how it is run, and what it needs compiled."""

    make: Callable[[Case, np.random.Generator], Arrays]
    run: Callable[[GuardedMemory, Case, Arrays], list[Output]]
    shapes: Callable[[Case], list[Shape]]
    # Those that it always has, and those that it has in a dtype, which may be the first.
    cases: Iterable[Case] = ()
    dtype_cases: Callable[[DType, bool], Iterable[Case]] = lambda dtype, first: ()


def cases_of(op: str, names: str, *rows: tuple[object, ...]) -> list[Case]:
    return [Case(op, dict(zip(names.split(), row, strict=False))) for row in rows]


# Takes a sampler and an operator's arguments, runs it, and gives what to compare. It computes the
# reference first, so that a damaged dump's shapes never reach a device.
Verify = Callable[..., Iterator[Output]]


def verified(
    verify: Verify, arguments: Callable[[GuardedMemory, Case, Arrays], tuple[object, ...]]
) -> Callable[[GuardedMemory, Case, Arrays], list[Output]]:
    """Runs a check just as a sweep verifies the operator, on all of its output."""

    def run(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
        return [*verify(Sampler(memory.backend, whole=True), *arguments(memory, case, arrays))]

    return run
