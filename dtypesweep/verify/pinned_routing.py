"""Makes a run in steps choose the experts that a whole run chose, where the choice was a near-tie.

The two round differently, and one other expert would change the logits by far more than rounding.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Choices, OperatorProxy, Operators, Tensor
from dtypesweep.models.language import Chunk, Watcher
from dtypesweep.reference.operators import linear
from dtypesweep.reference.routing import shares
from dtypesweep.spec.blocks import Routing


class PinnedRouting(Watcher, OperatorProxy):
    """Records the first run. Before each later one, set `times` to the positions that it takes."""

    def __init__(self, backend: Backend, sequences: int) -> None:
        Watcher.__init__(self, backend)
        OperatorProxy.__init__(self, backend)
        self._sequences, self._layer, self.times = sequences, 0, slice(None)
        self._chosen: dict[int, Array] = {}

    @contextmanager
    def layer(self, index: int, chunk: Chunk, x: Tensor) -> Iterator[Operators]:
        self._layer = index
        yield self.operators

    def route(
        self,
        x: Tensor,
        router: Tensor,
        correction: Tensor | None,
        routing: Routing,
        out: Choices[Tensor],
    ) -> None:
        backend = self._backend
        backend.route(x, router, correction, routing, out)
        actual = backend.read(out.shares)
        chosen = actual.reshape(self._sequences, -1, actual.shape[1]) != 0
        first = self._chosen.setdefault(self._layer, chosen)
        favoured = first[:, self.times].reshape(actual.shape)
        if (differs := np.flatnonzero(((actual != 0) != favoured).any(1))).size:
            logits = linear(backend.read(x)[differs], backend.read(router))
            bias = None if correction is None else backend.read(correction)
            actual[differs] = shares(logits, bias, routing, favoured[differs])
            backend.copy(backend.upload(actual), out.shares)
            largest = np.argsort(-np.abs(actual))[:, : routing.chosen].astype(np.int32)
            backend.copy(backend.upload(largest.reshape(-1, 1).view(np.float32)), out.experts)
