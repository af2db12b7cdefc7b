"""Packed matrices on a device: from master weights, from the host's encoding, and back to it."""

import ctypes
from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.gpu import plans
from dtypesweep.backends.gpu.driver import OutOfMemory
from dtypesweep.backends.gpu.layout import (
    K_TILE,
    TILE_ROWS,
    DeviceMatrix,
    DeviceTensor,
    Range,
    Tiling,
    ceil_div,
    tiled,
)
from dtypesweep.backends.gpu.masters import Masters
from dtypesweep.backends.gpu.plans import Plan
from dtypesweep.backends.gpu.runtime import Runtime, over
from dtypesweep.formats.codec import ArraySource, Encoded, Encoder, MatrixSource
from dtypesweep.formats.digest import MatrixHash, hash_tensor_scale
from dtypesweep.formats.scalings import BY_RANGE, Scales
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import row_blocks

# Several words a thread, so that a small matrix goes round the same loops as a large one.
_DIGEST_BLOCK_BYTES = 32 << 10
# A matrix that does not fit beside its master is packed in about this many bands of rows.
_BANDS = 32


@dataclass(frozen=True)
class DeviceEncoder:
    runtime: Runtime
    masters: Masters
    processors: int

    def _addresses(self, tiling: Tiling) -> tuple[int, ...]:
        return tuple(self.runtime.memory.take(size) if size else 0 for size in tiling.sizes)

    def load(self, encoded: Encoded) -> DeviceMatrix:
        tiling, parts = tiled(encoded)
        matrix = DeviceMatrix(tiling, self._addresses(tiling), encoded.tensor_scale)
        for address, part in zip(matrix.addresses, parts, strict=True):
            self.runtime.put(address, part)
        return matrix

    def _importance(self, importance: Array | None, tiling: Tiling) -> ctypes.c_void_p:
        if importance is None:
            return ctypes.c_void_p()
        padded = np.zeros(tiling.k_tiles * K_TILE, np.float32)
        padded[: tiling.columns] = importance
        return ctypes.c_void_p(self.runtime.upload(padded).address)

    def pack(
        self, source: MatrixSource, storage: Storage, importance: Array | None
    ) -> DeviceMatrix:
        addresses = self._addresses(Tiling(storage, *source.shape))
        try:
            return self._pack_at(addresses, source, storage, importance)
        except OutOfMemory:
            if storage.scale:
                raise
        return self._pack_by_bands(addresses, source, storage)

    def _pack_by_bands(
        self, addresses: tuple[int, ...], source: MatrixSource, storage: Storage
    ) -> DeviceMatrix:
        """With no scales, each band of rows packs alone, so the whole master need not be here."""
        (rows, columns), (codes, *unused) = source.shape, addresses
        for band in row_blocks(rows, columns, rows * columns // _BANDS):
            start = codes + Tiling(storage, band.start, columns).sizes[0]
            own = ArraySource(source.read(band), source.name)
            self._pack_at((start, *unused), own, storage, None)
        return DeviceMatrix(Tiling(storage, rows, columns), addresses)

    def _pack_at(
        self,
        addresses: tuple[int, ...],
        source: MatrixSource,
        storage: Storage,
        importance: Array | None,
    ) -> DeviceMatrix:
        runtime, tiling = self.runtime, Tiling(storage, *source.shape)
        program = plans.encode(storage)
        each_run = over(program, tiling.tiles * TILE_ROWS * tiling.runs)
        with runtime.memory.scope():
            # It comes first, since a device that draws the weights finds their extremes too.
            self.masters.fetch(source)
            fitting, weighing = (
                Encoder(source, storage).fitting,
                self._importance(importance, tiling),
            )
            matrix = DeviceMatrix(
                tiling, addresses, storage.scaling.tensor_scale(storage.element, fitting)
            )
            if storage.scaling != BY_RANGE:
                master = self.masters.fetch(source)
                runtime.launch(each_run, matrix, master, storage.limit, fitting.search, weighing)
                return matrix
            ranges = runtime.pointer(ctypes.sizeof(Range) * tiling.scale_count)
            searched = self._search_ranges(source, storage, weighing)
            operands = matrix, self.masters.fetch(source), storage.limit
            if storage.scale:
                how = Range(*(end.item() for end in fitting.whole)), fitting.one_scale, searched
                runtime.launch(
                    over(program, tiling.scale_count), *operands, *how, ranges, kernel="fit_groups"
                )
            runtime.launch(each_run, *operands, ranges)
        return matrix

    def _search_ranges(
        self, source: MatrixSource, storage: Storage, importance: ctypes.c_void_p
    ) -> DeviceTensor | None:
        if (program := plans.search_ranges(storage)) is None:
            return None
        (rows, columns), width = source.shape, storage.group_width(source.shape[1])
        groups = ceil_div(columns, width)
        values, ranges = self.runtime.empty(rows, columns), self.runtime.empty(rows, 2 * groups)
        operands = self.masters.fetch(source), rows, columns, width, storage.limit, importance
        self.runtime.launch(over(program, rows * groups, 128), *operands, values, ranges)
        return ranges

    def scales(self, matrix: DeviceMatrix) -> Scales:
        tiling, storage = matrix.tiling, matrix.tiling.storage
        rows, words = storage.scale_shape(tiling.rows, tiling.columns)

        def untiled(address: int, word: np.dtype[np.generic] | None) -> Array | None:
            if word is None or not address:
                return None
            tiles = self.runtime.get(address, (tiling.tiles, tiling.scale_words, TILE_ROWS), word)
            return tiles[:, :words].swapaxes(1, 2).reshape(-1, words)[:rows].copy()

        _, scales, offsets = matrix.addresses
        word = storage.scaling.word_type(storage.element)
        return Scales(untiled(scales, word), untiled(offsets, np.dtype("f4")), matrix.tensor_scale)

    def unload(self, matrix: DeviceMatrix) -> Encoded:
        tiling, storage, scales = matrix.tiling, matrix.tiling.storage, self.scales(matrix)
        size = ceil_div(tiling.rows * tiling.columns * storage.dtype.bits, 8)
        with self.runtime.memory.scope():
            plan = over(plans.encode(storage), words := ceil_div(size, 8))
            self.runtime.launch(
                plan, matrix, stream := self.runtime.pointer(8 * words), kernel="copy_stream"
            )
            packed = self.runtime.get(stream.value, size, np.uint8)
        shape = tiling.rows, tiling.columns
        return Encoded(storage, shape, packed, scales.words, scales.offsets, scales.tensor_scale)

    def hash(self, matrix: DeviceMatrix) -> MatrixHash:
        runtime, tiling = self.runtime, matrix.tiling
        blocks = min(ceil_div(tiling.sizes[0], _DIGEST_BLOCK_BYTES), 8 * self.processors)
        plan = Plan(plans.encode(tiling.storage), blocks, 256)
        with runtime.memory.scope():
            sums = runtime.pointer(blocks * 3 * 8)
            scale_shape = tiling.storage.scale_shape(tiling.rows, tiling.columns)
            runtime.launch(plan, matrix, *scale_shape, sums, kernel="digest")
            codes, scales, offsets = runtime.get(sums.value, (blocks, 3), np.uint64).sum(0)
        return int(codes), int(scales), int(offsets), *hash_tensor_scale(matrix.tensor_scale)
