"""Reads a backend's tensors for verification: all of each, or a sample."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import ALL, Matrix, Tensor
from dtypesweep.formats.stored_matrix import StoredMatrix

# A sample is some stretches, spread evenly from the first element to the last: (count, length).
TOKEN_SAMPLE = 3, 8
ROW_SAMPLE = 8, 64
CHANNEL_SAMPLE = 2, 16


def spread(count: int, runs: int, length: int) -> list[slice]:
    if count <= runs * length:
        return [slice(0, count)]
    starts = ((count - length) * run // (runs - 1) for run in range(runs))
    return [slice(start, start + length) for start in starts]


@dataclass(frozen=True)
class Sampler:
    backend: Backend
    whole: bool
    # Gives the stored matrix behind one that is on the backend.
    origin: Callable[[Matrix], StoredMatrix] | None = None

    def runs(self, count: int, sample: tuple[int, int]) -> list[slice]:
        return [slice(0, count)] if self.whole else spread(count, *sample)

    def token_runs(self, tensor: Tensor) -> list[slice]:
        return self.runs(tensor.shape[0], TOKEN_SAMPLE)

    def tokens(self, tensor: Tensor) -> Array:
        return np.vstack([self.read(tensor, run) for run in self.token_runs(tensor)])

    def rows(self, tensor: Tensor, indices: Array) -> Array:
        if self.whole:
            return self.read(tensor)[indices]
        rows = [self.read(tensor, slice(row, row + 1)) for row in indices.tolist()]
        return np.reshape(rows, (len(indices), tensor.shape[1]))

    def optional_tokens(self, tensor: Tensor | None) -> Array | None:
        return None if tensor is None else self.tokens(tensor)

    def read(self, tensor: Tensor, rows: slice = ALL, columns: slice = ALL) -> Array:
        return self.backend.read(tensor[rows, columns])

    def optional(self, tensor: Tensor | None, columns: slice = ALL) -> Array | None:
        return None if tensor is None else self.read(tensor, ALL, columns)

    def stored(self, matrix: Matrix) -> StoredMatrix:
        assert self.origin, "a matrix cannot be verified without its origin"
        return self.origin(matrix)
