"""A model's residual stream for every token of a text: on the backend, or else on the host."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Tensor


class Stream:
    """It lasts until the scope ends, and so does what `get` gives."""

    def __init__(self, backend: Backend, tokens: int, width: int) -> None:
        self._backend, self._whole = backend, backend.empty(tokens, width)

    def get(self, rows: slice) -> Tensor:
        return self._whole[rows, :]

    def put(self, rows: slice, x: Tensor) -> None:
        self._backend.copy(x, self._whole[rows, :])

    @contextmanager
    def changing(self, rows: slice) -> Iterator[Tensor]:
        """Opens a scope, in which these rows may be changed in place."""
        with self._backend.scope():
            yield self.get(rows)


class HostStream(Stream):
    def __init__(self, backend: Backend, tokens: int, width: int) -> None:
        self._backend, self._array = backend, np.zeros((tokens, width), np.float32)

    def get(self, rows: slice) -> Tensor:
        return self._backend.upload(self._array[rows])

    def put(self, rows: slice, x: Tensor) -> None:
        self._array[rows] = self._backend.read(x)

    @contextmanager
    def changing(self, rows: slice) -> Iterator[Tensor]:
        with super().changing(rows) as x:
            yield x
            self.put(rows, x)
