"""Tensors and packed matrices as they lie on a device. kernels/formats/packed.h draws it."""

import ctypes
import math
from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.formats.codec import Encoded, matrix_shape, packed_rows, storage_of
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import LARGE_BLOCK_ELEMENTS, row_blocks, thread_map

WARP = 32
TILE_ROWS = 8
QUARTERS = 4
K_TILE = 128


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


@dataclass(frozen=True)
class DeviceTensor:
    address: int
    shape: tuple[int, int]
    stride: int

    def __getitem__(self, index: tuple[slice, slice]) -> "DeviceTensor":
        rows, columns = (range(size)[part] for size, part in zip(self.shape, index, strict=True))
        address = self.address + 4 * (rows.start * self.stride + columns.start)
        return DeviceTensor(address, (len(rows), len(columns)), self.stride)

    @property
    def contiguous(self) -> bool:
        return self.stride == self.shape[1] or self.shape[0] <= 1


@dataclass(frozen=True)
class Tiling:
    storage: Storage
    rows: int
    columns: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, TILE_ROWS)

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.columns, K_TILE)

    @property
    def scale_words(self) -> int:
        """Counts the scale words of a padded row. A tensor's one scale is repeated for each row."""
        return self.storage.scale_shape(1, self.k_tiles * K_TILE)[1] or 1

    @property
    def run_codes(self) -> int:
        """Counts the codes that a thread holds in registers at once."""
        return 32 if self.storage.dtype.bits % 16 else 8

    @property
    def run_words(self) -> int:
        return self.run_codes * self.storage.dtype.bits // 32

    @property
    def runs(self) -> int:
        """Counts the runs of one padded row."""
        return self.k_tiles * K_TILE // self.run_codes

    @property
    def scale_count(self) -> int:
        return self.tiles * TILE_ROWS * self.scale_words

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Bytes of codes, scales and offsets."""
        element = self.storage.element
        codes = self.tiles * TILE_ROWS * self.k_tiles * K_TILE * element.bits // 8
        scales = self.scale_count * self.storage.word_bytes
        return codes, scales, self.scale_count * 4 * self.storage.stores_offsets


@dataclass(frozen=True)
class DeviceMatrix:
    tiling: Tiling
    addresses: tuple[int, ...]
    tensor_scale: float | None = None

    @property
    def dtype(self) -> str:
        return self.tiling.storage.dtype.name


def _tiled_codes(encoded: Encoded, tiling: Tiling) -> Array:
    bits = tiling.storage.element.bits
    load_words = math.gcd(bits, 4)
    loads = bits // load_words
    tiled = np.empty((tiling.tiles, tiling.k_tiles, loads, TILE_ROWS, QUARTERS, load_words), "<u4")

    def tile_block(rows: slice) -> None:
        tiles = slice(rows.start // TILE_ROWS, ceil_div(rows.stop, TILE_ROWS))
        shape = len(tiled[tiles]) * TILE_ROWS, tiling.k_tiles * K_TILE * bits // 8
        padded, own = np.zeros(shape, np.uint8), packed_rows(encoded, rows)
        padded[: len(own), : own.shape[1]] = own
        words = padded.view("<u4")
        by_slot = words.reshape(-1, TILE_ROWS, tiling.k_tiles, QUARTERS, loads, load_words)
        tiled[tiles] = by_slot.transpose(0, 2, 4, 1, 3, 5)

    thread_map(tile_block, row_blocks(tiling.rows, tiling.columns, LARGE_BLOCK_ELEMENTS))
    return tiled


def _tiled_scales(scales: Array | None, tiling: Tiling) -> Array:
    if scales is None:
        return np.empty(0)
    padded = np.zeros((tiling.tiles * TILE_ROWS, tiling.scale_words), scales.dtype)
    padded[: tiling.rows, : scales.shape[1]] = scales
    return padded.reshape(tiling.tiles, TILE_ROWS, -1).swapaxes(1, 2).copy()


def tiled(encoded: Encoded) -> tuple[Tiling, list[Array]]:
    tiling = Tiling(storage_of(encoded), *matrix_shape(encoded))
    scales = [_tiled_scales(part, tiling) for part in (encoded.scales, encoded.offsets)]
    return tiling, [_tiled_codes(encoded, tiling), *scales]


# The structs that kernels take by value.


class View(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64))


class Packed(ctypes.Structure):
    _fields_ = (
        ("addresses", ctypes.c_void_p * 3),
        ("sizes", ctypes.c_int * 4),
        ("tensor_scale", ctypes.c_float),
    )


class Epilogue(ctypes.Structure):
    _fields_ = (("out", View), ("bias", View), ("residual", View), ("relu", ctypes.c_int))


class Expert(ctypes.Structure):
    _fields_ = (
        ("addresses", ctypes.c_void_p * 3),
        ("bias", ctypes.c_void_p),
        ("tensor_scale", ctypes.c_float),
    )


class ExpertOperands(ctypes.Structure):
    _fields_ = (
        ("table", ctypes.c_void_p),
        ("chosen", View),
        ("block_experts", ctypes.c_void_p),
        ("sorted", ctypes.c_void_p),
        ("pairs", ctypes.c_int),
        ("input_pairs", ctypes.c_int),
    )


class ConvOperands(ctypes.Structure):
    _fields_ = (("views", View * 4), ("first", ctypes.c_int), ("channels", ctypes.c_int))


class ScanOperands(ctypes.Structure):
    _fields_ = (("views", View * 11), ("sizes", ctypes.c_int * 4), ("limit", ctypes.c_float * 2))


class RoundingOperands(ctypes.Structure):
    _fields_ = (
        ("words", ctypes.c_uint64 * 2),
        ("stochastic", ctypes.c_int),
        ("limits", ctypes.c_float * 3),
    )


class AttentionOperands(ctypes.Structure):
    _fields_ = (("views", View * 8), ("sizes", ctypes.c_int * 6), ("scale", ctypes.c_float))


class RoutingOperands(ctypes.Structure):
    _fields_ = (("choices", ctypes.c_int * 5), ("factor", ctypes.c_float))


class BatchOperand(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64), ("step", ctypes.c_int64))


class ColumnsOperands(ctypes.Structure):
    _fields_ = (("batches", BatchOperand * 8),)


class Key(ctypes.Structure):
    _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))


class Range(ctypes.Structure):
    _fields_ = (("low", ctypes.c_float), ("high", ctypes.c_float))


def view(tensor: DeviceTensor | None) -> View:
    return View() if tensor is None else View(tensor.address, tensor.stride)


def packed(matrix: DeviceMatrix) -> Packed:
    tiling = matrix.tiling
    sizes = tiling.rows, tiling.columns, tiling.k_tiles, tiling.scale_words
    return Packed(matrix.addresses, sizes, matrix.tensor_scale or 0)


def expert(matrix: DeviceMatrix | None, bias: DeviceTensor | None) -> Expert:
    if matrix is None:
        return Expert()
    return Expert(matrix.addresses, bias and bias.address, matrix.tensor_scale or 0)
