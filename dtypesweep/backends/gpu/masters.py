"""Master weights on the device, kept while they fit, so that a sweep uploads them only once.

A large preset's are drawn there whenever they are needed, which is quicker still. Those that are
reordered or scaled are made there too, from the ones that they derive from.
"""

import itertools
import math
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import cast

import numpy as np

from dtypesweep.arrays import WORD_MASK, Array
from dtypesweep.backends.calibration import Resident
from dtypesweep.backends.gpu.driver import OutOfMemory
from dtypesweep.backends.gpu.layout import DeviceTensor, Key, ceil_div
from dtypesweep.backends.gpu.plans import Plan
from dtypesweep.backends.gpu.runtime import Operand, Runtime
from dtypesweep.backends.gpu.source import Program
from dtypesweep.formats.codec import MatrixSource
from dtypesweep.parallel import thread_map
from dtypesweep.spec.master import Derivation, MasterTensor
from dtypesweep.spec.seeded import Numbers

_SHARE_OF_FREE_MEMORY = 0.45
# Matrices of up to this size are too small to share among the threads, so each reads one.
_READ_WHOLE_ELEMENTS, _READ_AHEAD_ELEMENTS = 1 << 23, 1 << 27
# Smaller matrices upload faster than they encode.
_LEAST_KEPT_BYTES = 1 << 18
_MADE_BY_A_BLOCK, _MOST_MAKING_BLOCKS = 1 << 12, 1 << 11


def _uploaded(source: MatrixSource) -> MatrixSource:
    while isinstance(source, MasterTensor) and isinstance(source.origin, Derivation):
        source = source.origin.base
    return source


class Masters:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._room = int(runtime.driver.free_bytes() * _SHARE_OF_FREE_MEMORY)
        self._kept = weakref.WeakKeyDictionary[MatrixSource, DeviceTensor]()
        self._frees = ExitStack()
        # What is not kept stays until its scope ends.
        self._held: dict[MatrixSource, DeviceTensor] = {}
        self._coming: list[MatrixSource] = []
        self._read_ahead: dict[MatrixSource, Array] = {}

    def announce(self, sources: Iterable[MatrixSource]) -> None:
        small = (k for k in map(_uploaded, sources) if math.prod(k.shape) <= _READ_WHOLE_ELEMENTS)
        self._coming, self._read_ahead = [k for k in small if k not in self._kept], {}

    def _upload(self, source: MatrixSource, out: DeviceTensor) -> None:
        if source not in self._read_ahead and source in self._coming:
            coming = self._coming[self._coming.index(source) :]
            totals = itertools.accumulate(math.prod(other.shape) for other in coming)
            count = len([*itertools.takewhile(lambda total: total <= _READ_AHEAD_ELEMENTS, totals)])
            now, self._coming, self._read_ahead = coming[:count], coming[count:], {}
            arrays = thread_map(lambda other: other.read(slice(None)), now)
            self._read_ahead = dict(zip(now, arrays, strict=True))
        if source in self._read_ahead:
            self._runtime.put(out.address, self._read_ahead.pop(source))
        elif isinstance(source, MasterTensor):
            for rows, values in source.stream():
                self._runtime.put(out[rows, :].address, values)
        else:
            # Any other source is an array that the host holds already.
            self._runtime.put(out.address, source.read(slice(None)))

    def fetch(self, source: MatrixSource) -> DeviceTensor:
        """It is good until the scope ends or more memory is taken, which may drop what is kept."""
        if isinstance(source, Resident):
            return cast(DeviceTensor, source.tensor)
        if tensor := self._kept.get(source) or self._held.get(source):
            return tensor
        rows, columns = source.shape
        if isinstance(source, MasterTensor) and source.origin:
            self._make(source, source.origin, tensor := self._runtime.empty(rows, columns))
            return self._hold(source, tensor)
        # Any other source, such as a sample of rows, is soon gone.
        kept = isinstance(source, MasterTensor) and self._reserve(4 * rows * columns)
        tensor = (
            DeviceTensor(kept, source.shape, columns)
            if kept
            else self._runtime.empty(rows, columns)
        )
        self._upload(source, tensor)
        return self._kept.setdefault(source, tensor) if kept else self._hold(source, tensor)

    def _hold(self, source: MatrixSource, tensor: DeviceTensor) -> DeviceTensor:
        self._runtime.memory.on_scope_end(partial(self._held.pop, source))
        return self._held.setdefault(source, tensor)

    def _operands(self, origin: Numbers | Derivation) -> tuple[Operand, ...]:
        if isinstance(origin, Numbers):
            return Key(origin.key & WORD_MASK, origin.key >> 64), origin.is_normal, origin.factor
        places = origin.row_places, origin.column_places
        vectors = *places, origin.row_factors, origin.column_factors
        uploaded = [None if vector is None else self._runtime.upload(vector) for vector in vectors]
        return self.fetch(origin.base), *uploaded

    def _make(self, source: MasterTensor, origin: Numbers | Derivation, out: DeviceTensor) -> None:
        runtime = self._runtime
        blocks = min(ceil_div(source.size, _MADE_BY_A_BLOCK), _MOST_MAKING_BLOCKS)
        kernel = "draw_weights" if isinstance(origin, Numbers) else "derive_weights"
        with runtime.memory.scope():
            plan, ends = Plan(Program.of("make_weights"), blocks, 256), runtime.empty(blocks, 2)
            runtime.launch(plan, *self._operands(origin), out, *out.shape, ends, kernel=kernel)
            if not source.knows_extremes:
                depth, height = runtime.get(ends.address, ends.shape, np.float32).max(0).tolist()
                source.note_extremes(-depth, height)

    def _reserve(self, size: int) -> int | None:
        if _LEAST_KEPT_BYTES <= size <= self._room:
            with suppress(OutOfMemory):
                address = self._runtime.driver.allocate(size)
                self._frees.callback(self._runtime.driver.free, address)
                self._room -= size
                return address
        return None

    def drop(self) -> None:
        """Nothing is kept again, since memory that ran out once would run out again."""
        self._kept.clear()
        self._room = 0
        self._frees.close()
