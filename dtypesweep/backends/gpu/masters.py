"""Master weights on the device, kept while they fit, so that a sweep uploads them only once."""

import weakref
from contextlib import ExitStack, suppress

from dtypesweep.backends.gpu.driver import OutOfMemory
from dtypesweep.backends.gpu.layout import DeviceTensor
from dtypesweep.backends.gpu.runtime import Runtime
from dtypesweep.formats.codec import MatrixSource
from dtypesweep.parallel import row_blocks

_SHARE_OF_FREE_MEMORY = 0.45
_UPLOAD_ELEMENTS = 1 << 25
# Smaller matrices upload faster than they encode.
_LEAST_KEPT_BYTES = 1 << 18


class Masters:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._room = int(runtime.driver.free_bytes() * _SHARE_OF_FREE_MEMORY)
        self._kept = weakref.WeakKeyDictionary[MatrixSource, DeviceTensor]()
        self._frees = ExitStack()

    def fetch(self, source: MatrixSource) -> DeviceTensor:
        """It is good until the scope ends or more memory is taken, which may drop what is kept."""
        if source in self._kept:
            return self._kept[source]
        rows, columns = source.shape
        size = 4 * rows * columns
        kept = self._reserve(size)
        tensor = DeviceTensor(kept or self._runtime.memory.take(size), (rows, columns), columns)
        for block in row_blocks(rows, columns, _UPLOAD_ELEMENTS):
            self._runtime.put(tensor[block, :].address, source.read(block))
        if kept:
            self._kept[source] = tensor
        return tensor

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
