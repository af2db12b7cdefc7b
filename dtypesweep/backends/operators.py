"""The operators that models are written over.

A tensor has one row a token, and the rows of a batch go sequence after sequence. Operators write
into `out`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from dtypesweep.arrays import Array


class Tensor(Protocol):
    """A float32 matrix in a backend's memory. Two slices give a view of it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: tuple[slice, slice], /) -> Self: ...


class Matrix(Protocol):
    """Packed weights in a backend's memory, which only that backend can look into."""

    @property
    def dtype(self) -> str: ...


# One backend's own types. Code that runs on any backend uses the protocols instead.
T = TypeVar("T", bound=Tensor)
M = TypeVar("M", bound=Matrix)
Converted = TypeVar("Converted", bound=Tensor)

ALL = slice(None)
PROBES = 4
# What `score` leaves for each token. kernels/operators/score.hip has the same fields.
SCORE = np.dtype(
    [(name, "<f8") for name in ("sum", "squares", "error_squares", "master_squares")]
    + [(name, "<f8") for name in ("nll", "kl", "agrees")]
    + [("probes", "<f8", PROBES)]
)


@dataclass(frozen=True)
class Scan(Generic[T]):
    """C channels in H heads and G groups, with N states each, over S sequences."""

    u: T  # [tokens, C]
    delta: T  # [tokens, H], before its bias and softplus
    a_log: T  # [H, N], or [H, 1] when a head's states decay alike
    b: T  # [tokens, G × N]
    c: T  # [tokens, G × N]
    state: T  # [S × C, N], read and replaced
    skip: T | None = None  # [1, H]
    delta_bias: T | None = None  # [1, H]
    gate: T | None = None  # [tokens, C]
    delta_limit: tuple[float, float] = (0.0, math.inf)

    def tensors(self) -> dict[str, T]:
        named = {field.name: getattr(self, field.name) for field in fields(self)}
        return {k: v for k, v in named.items() if v is not None and k != "delta_limit"}

    def map(self, convert: Callable[[T], Converted]) -> "Scan[Converted]":
        converted = {name: convert(tensor) for name, tensor in self.tensors().items()}
        return Scan(**converted, delta_limit=self.delta_limit)


@dataclass(frozen=True)
class ScanSizes:
    sequences: int
    length: int
    channels: int
    heads: int
    groups: int
    states: int

    @classmethod
    def of(cls, scan: Scan[T]) -> "ScanSizes":
        (tokens, channels), (state_rows, states) = scan.u.shape, scan.state.shape
        sequences = state_rows // channels
        heads, groups = scan.delta.shape[1], scan.b.shape[1] // states
        return cls(sequences, tokens // sequences, channels, heads, groups, states)


@dataclass(frozen=True)
class Rotary:
    """Element i < rotated / 2 of a head turns with element i + pairing / 2."""

    head_width: int
    rotated: int
    pairing: int
    start: int = 0
    base: float = 10000.0


class GenericOperators(ABC, Generic[T, M]):
    @abstractmethod
    def empty(self, rows: int, columns: int) -> T:
        """The tensor lives until the enclosing scope ends."""

    @abstractmethod
    def zero(self, tensor: T) -> None: ...

    @abstractmethod
    def embed(self, matrix: M, ids: T, out: T) -> None:
        """Decodes the rows that `ids`, an uploaded int32 column, name."""

    @abstractmethod
    def rmsnorm(
        self, x: T, weight: T | None, out: T, epsilon: float, groups: int = 1, gate: T | None = None
    ) -> None:
        """Normalises each group of columns, then multiplies by `weight` and by silu(gate)."""

    @abstractmethod
    def linear(
        self,
        x: T,
        matrix: M,
        out: T,
        bias: T | None = None,
        residual: T | None = None,
        relu: bool = False,
    ) -> None:
        """relu(x · matrixᵀ + bias) + residual. The residual may be `out`."""

    @abstractmethod
    def conv(self, x: T, weight: T, bias: T | None, state: T, out: T, sequences: int) -> None:
        """Convolves each channel causally, then takes SiLU. `state` is the inputs before."""

    @abstractmethod
    def scan(self, scan: Scan[T], out: T) -> None:
        """h ← exp(Δ A) h + Δ B u, then (C · h + skip × u) × silu(gate)."""

    @abstractmethod
    def score(self, logits: T, master: T, targets: T) -> Array:
        """Returns one SCORE record a row, on the host."""


Operators = GenericOperators[Tensor, Matrix]
