"""Rounds each batch of matrices to the storages that are wanted, and saves it behind the work."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial

from dtypesweep.backends.base import Backend, Work
from dtypesweep.backends.shapes import EncodeShape, RoundColumnsShape
from dtypesweep.formats.codec import Encoded, MatrixSource
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import thread_map
from dtypesweep.rounding.correction import Correction
from dtypesweep.rounding.curvature import Curvature
from dtypesweep.rounding.retries import round_best_of
from dtypesweep.rounding.spill import Key
from dtypesweep.spec.master import Master


class BatchRounder:
    """`start` runs `put` on another thread. Results go into `recent` at once, if it is given."""

    def __init__(
        self,
        backend: Backend,
        master: Master,
        wanted: Mapping[str, list[Storage]],
        put: Callable[[Key, Encoded], None],
        start: Callable[[Work], None],
        recent: dict[Key, Encoded] | None = None,
        tries: int = 1,
    ) -> None:
        self._backend, self._master, self._wanted = backend, master, wanted
        self._put, self._start, self._recent, self._tries = put, start, recent, tries
        for storage in dict.fromkeys(itertools.chain(*wanted.values())):
            backend.expect([EncodeShape(storage), RoundColumnsShape(storage)])

    def round(
        self, names: list[str], curvature: Curvature | None, correction: Correction | None = None
    ) -> None:
        backend, first = self._backend, 0
        for storages, alike in itertools.groupby(names, self._wanted.get):
            members = slice(first, first := first + len([*alike]))
            for storage in storages or ():
                sources: list[MatrixSource] = [self._master.tensors[k] for k in names[members]]
                sources = [*map(correction.of, sources)] if correction else sources
                if curvature is None:
                    rounded = [backend.encode(source, storage) for source in sources]
                else:
                    own = curvature.members(members)
                    rounded = round_best_of(self._tries, backend, sources, storage, own)
                results = [((k, storage), v) for k, v in zip(names[members], rounded, strict=True)]
                if self._recent is not None:
                    self._recent.update(results)
                self._start(partial(thread_map, lambda result: self._put(*result), results))
