"""A packed matrix as the compiled kernels take it. kernels/cpu/tiles.h draws it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from dtypesweep.arrays import Array
from dtypesweep.formats.codec import Encoded, matrix_shape, packed_rows, storage_of
from dtypesweep.formats.packing import pack, unpack
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import BLOCK_ELEMENTS, spans, thread_map

LANES = 16
VECTOR_BYTES = 4 * LANES
# As in kernels/cpu/panel.h, and the rows that a panel is given.
PANEL_LANES, PANEL_VECTORS, PANEL_DEPTH = 64, 4, 128
_PADDED_TO = 32


def vectors(count: int) -> int:
    """Counts the vectors that hold this many values."""
    return -(-count // LANES)


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Makes an empty array that starts where a vector may."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + VECTOR_BYTES, np.uint8)
    return memory[-memory.ctypes.data % VECTOR_BYTES :][:size].view(dtype).reshape(shape)


def padded(columns: int) -> int:
    return columns + -columns % _PADDED_TO


def _to_tiles(rows: Array, tiles: Array) -> None:
    whole = rows
    if rows.shape != (len(tiles) * LANES, tiles.shape[1]):
        whole = np.zeros((len(tiles) * LANES, tiles.shape[1]), rows.dtype)
        whole[: len(rows), : rows.shape[1]] = rows
    tiles[:] = whole.reshape(len(tiles), LANES, -1).swapaxes(1, 2)


def _to_rows(tiles: Array) -> Array:
    return tiles.swapaxes(1, 2).reshape(-1, tiles.shape[1])


@dataclass(frozen=True, eq=False)
class Tiles:
    """Each array is [tile, word, row of the tile]. Every row repeats a tensor's one scale."""

    storage: Storage
    rows: int
    columns: int
    codes: Array
    scales: Array | None
    offsets: Array | None
    tensor_scale: float | None

    @classmethod
    def empty(cls, storage: Storage, shape: tuple[int, int], tensor_scale: float | None) -> Self:
        tiles, columns = vectors(shape[0]), padded(shape[1])

        def per_group(word: np.dtype[np.generic] | None) -> Array | None:
            if word is None:
                return None
            words = aligned((tiles, storage.scale_shape(1, columns)[1], LANES), word)
            words.fill(0)
            return words

        codes = aligned((tiles, columns * storage.dtype.bits // 32, LANES), np.uint32)
        scales = per_group(storage.scaling.word_type(storage.element))
        offsets = per_group(np.dtype(np.float32) if storage.stores_offsets else None)
        return cls(storage, *shape, codes, scales, offsets, tensor_scale)

    @classmethod
    def of(cls, encoded: Encoded) -> Self:
        matrix = cls.empty(storage_of(encoded), matrix_shape(encoded), encoded.tensor_scale)

        def fill(tiles: slice) -> None:
            own = packed_rows(encoded, matrix.rows_of(tiles))
            widened = np.zeros((len(own), 4 * matrix.codes.shape[1]), np.uint8)
            widened[:, : own.shape[1]] = own
            _to_tiles(widened.view(np.uint32), matrix.codes[tiles])

        thread_map(fill, matrix.blocks())
        for given, tiled in (encoded.scales, matrix.scales), (encoded.offsets, matrix.offsets):
            if given is not None and tiled is not None:
                _to_tiles(np.broadcast_to(given, (matrix.rows, given.shape[1])), tiled)
        return matrix

    @property
    def dtype(self) -> str:
        return self.storage.dtype.name

    @property
    def has_whole_words(self) -> bool:
        return self.columns * self.storage.dtype.bits % 32 == 0

    def blocks(self, elements: int = BLOCK_ELEMENTS) -> list[slice]:
        """Cuts the tiles into spans whose weights stay in a core's cache."""
        return spans(len(self.codes), max(1, elements // (LANES * self.columns)))

    def rows_of(self, tiles: slice) -> slice:
        return slice(tiles.start * LANES, min(tiles.stop * LANES, self.rows))

    def encoded(self) -> Encoded:
        """Gives the matrix as it is stored."""
        element, words = self.storage.element, _to_rows(self.codes)[: self.rows]
        if self.has_whole_words:
            stream = words[:, : self.columns * element.bits // 32].ravel().view(np.uint8)
        else:
            count = self.rows * padded(self.columns)
            codes = unpack(words.ravel().view(np.uint8), element.bits, count, element.code_type)
            stream = pack(codes.reshape(self.rows, -1)[:, : self.columns], element.bits)
        rows, groups = self.storage.scale_shape(self.rows, self.columns)
        parts = self.scales, self.offsets
        scales, offsets = (None if p is None else _to_rows(p)[:rows, :groups].copy() for p in parts)
        shape = self.rows, self.columns
        return Encoded(self.storage, shape, stream, scales, offsets, self.tensor_scale)

    @cached_property
    def operands(self) -> tuple[int | float, ...]:
        """Gives the fields of the kernels' `Tiles`."""
        addresses = (
            0 if p is None else p.ctypes.data for p in (self.codes, self.scales, self.offsets)
        )
        group, scale_words = (
            self.storage.group or padded(self.columns),
            0 if self.scales is None else self.scales.shape[1],
        )
        sizes = self.rows, self.columns, group, self.codes.shape[1], scale_words
        return *addresses, *sizes, self.tensor_scale or 0.0
