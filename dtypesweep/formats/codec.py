"""Matrices to packed codes and back, a block of rows at a time."""

import warnings
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from dtypesweep.arrays import Array, as_array
from dtypesweep.errors import DtypesweepWarning, InputError
from dtypesweep.formats.fit import Range, least_squares_range, round_trip, squared_error
from dtypesweep.formats.packing import pack, unpack
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import BLOCK_ELEMENTS, row_blocks, thread_map


class MatrixSource(Protocol):
    """Finite float32 weights `[outputs, inputs]` that can be read by rows."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def extremes(self) -> tuple[float, float]: ...

    def read(self, rows: slice) -> Array: ...


class ArraySource:
    def __init__(self, array: ArrayLike, name: str = "array") -> None:
        given = as_array(array, name)
        if given.dtype.kind in "cOSUMm" or given.dtype.names or given.size == 0:
            raise InputError(f"{name} must hold real numbers, and at least one")
        with np.errstate(over="ignore"):
            self._array = given.astype(np.float32).reshape(-1, given.shape[-1] if given.ndim else 1)
        self.name = name
        self.shape = self._array.shape[0], self._array.shape[1]
        self.extremes = float(self._array.min()), float(self._array.max())
        if not np.isfinite(self.extremes).all():
            raise InputError(f"{name} holds a value that is NaN or infinite in float32")

    def read(self, rows: slice) -> Array:
        return self._array[rows]


@dataclass(frozen=True, eq=False)
class Encoded:
    """An array as it is stored: codes in row-major order, and each group's scale and offset."""

    _storage: Storage
    shape: tuple[int, ...]
    packed: Array
    scales: Array | None
    offsets: Array | None

    @property
    def dtype(self) -> str:
        return self._storage.dtype.name

    @property
    def scale(self) -> str | None:
        return self._storage.scale

    @property
    def nbytes(self) -> int:
        parts = self.packed, self.scales, self.offsets
        return sum(part.nbytes for part in parts if part is not None)


def storage_of(encoded: Encoded) -> Storage:
    return encoded._storage


def matrix_shape(encoded: Encoded) -> tuple[int, int]:
    return int(np.prod(encoded.shape[:-1])), encoded.shape[-1] if encoded.shape else 1


def _by_group(block: Array, width: int) -> list[tuple[slice, Array]]:
    """Gives the whole groups, then a short last one, as their slice and [rows, groups, width]."""
    rows, columns = block.shape
    whole, left = divmod(columns, width)
    edge = whole * width
    parts = [(slice(0, whole), block[:, :edge].reshape(rows, whole, width))]
    if left:
        parts.append((slice(whole, whole + 1), block[:, None, edge:]))
    return parts


def _joined(parts: list[Array]) -> Array:
    flat = [part.reshape(len(part), -1) for part in parts]
    return flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)


def _values(storage: Storage, codes: Array, scales: Array | None, offsets: Array | None) -> Array:
    def of_groups(array: Array | None, groups: slice) -> Array | None:
        return None if array is None else array[:, groups, None]

    parts = _by_group(codes, storage.group_width(codes.shape[1]))
    return _joined(
        [
            storage.element.values(part, of_groups(scales, groups), of_groups(offsets, groups))
            for groups, part in parts
        ]
    )


def clipped_extremes(source: MatrixSource, storage: Storage) -> tuple[float, float]:
    """Gives the matrix's range once saturated, with a warning if that changes it."""
    low, high = source.extremes
    limit = storage.element.limit
    if max(-low, high) > limit:
        message = f"{source.name}: weights beyond ±{limit:.6g} saturate in {storage.dtype.name}"
        warnings.warn(message, DtypesweepWarning, stacklevel=1)
    # Adding zero turns −0 into +0, so that the order of a reduction cannot show in a digest.
    return min(max(low, -limit), limit) + 0.0, min(max(high, -limit), limit) + 0.0


class Encoder:
    """Encodes any rows of one matrix, each as it would be in the whole."""

    def __init__(self, source: MatrixSource, storage: Storage) -> None:
        self._source, self._storage, self.columns = source, storage, source.shape[1]
        low, high = clipped_extremes(source, storage)
        self._saturates = (low, high) != source.extremes
        self._whole: Range = np.full((1, 1, 1), low, "f4"), np.full((1, 1, 1), high, "f4")
        if storage.scale == "tensor" and storage.fit == "mse":
            self._whole = self._fitted_whole()

    def _read(self, rows: slice) -> Array:
        block, limit = self._source.read(rows), self._storage.element.limit
        return np.clip(block, -limit, limit) if self._saturates else block

    def _fitted_whole(self) -> Range:
        """Searches on a sample, and keeps the outcome only if the whole matrix agrees."""
        element, blocks = self._storage.element, row_blocks(*self._source.shape)
        stride = max(1, int(np.prod(self._source.shape)) // BLOCK_ELEMENTS) | 1
        sample = np.concatenate(thread_map(lambda r: self._read(r).flat[::stride], blocks))
        fitted = least_squares_range(element, sample[None, None], *self._whole)

        def gain(rows: slice) -> float:
            block = self._read(rows).reshape(1, 1, -1)
            before, after = (
                squared_error(block, round_trip(element, block, *ends)).item()
                for ends in (self._whole, fitted)
            )
            return float(before - after)

        return fitted if sum(thread_map(gain, blocks)) > 0 else self._whole

    def _range(self, groups: Array) -> Range:
        if self._storage.scale in (None, "tensor"):
            return self._whole
        low, high = groups.min(-1, keepdims=True) + 0.0, groups.max(-1, keepdims=True) + 0.0
        if self._storage.fit == "mse":
            return least_squares_range(self._storage.element, groups, low, high)
        return low, high

    def _quantise(self, rows: slice) -> tuple[Array, Array | None, Array | None]:
        element, block = self._storage.element, self._read(rows)
        parts = [part for _, part in _by_group(block, self._storage.group_width(block.shape[1]))]
        ranges = [self._range(part) for part in parts]
        codes = _joined([element.codes(p, *ends) for p, ends in zip(parts, ranges, strict=True)])
        low, high = (_joined(list(ends)) for ends in zip(*ranges, strict=True))
        scales = element.scales(low, high) if element.scale_bytes else None
        return codes, scales, low if element.has_offset else None

    def rounded(self, rows: slice) -> Array:
        """Gives what these rows decode to."""
        return _values(self._storage, *self._quantise(rows))

    def encode(self, part: slice = slice(None)) -> Encoded:
        """Encodes all the rows, or some of them as a matrix of their own."""
        first, stop, _ = part.indices(self._source.shape[0])
        rows, columns, storage = stop - first, self.columns, self._storage
        bits, element = storage.dtype.bits, storage.element
        packed = np.empty(-(-rows * columns * bits // 8), np.uint8)
        scale_shape = storage.scale_shape(rows, columns)
        scale_type = np.uint8 if element.scale_bytes == 1 else np.float32
        scales = np.empty(scale_shape, scale_type) if element.scale_bytes else None
        offsets = np.empty(scale_shape, np.float32) if element.has_offset else None

        def encode_block(block: slice) -> None:
            codes, block_scales, block_offsets = self._quantise(
                slice(first + block.start, first + block.stop)
            )
            stream = pack(codes, bits)
            packed[block.start * columns * bits // 8 :][: len(stream)] = stream
            for whole, values in (scales, block_scales), (offsets, block_offsets):
                if whole is not None:
                    _scale_rows(storage, whole, block)[:] = values

        thread_map(encode_block, row_blocks(rows, columns))
        return Encoded(storage, (rows, columns), packed, scales, offsets)


def _scale_rows(storage: Storage, scales: Array, rows: slice) -> Array:
    return scales if storage.scale == "tensor" else scales[rows]


def codes_of(encoded: Encoded, rows: slice) -> Array:
    element, columns = storage_of(encoded).element, matrix_shape(encoded)[1]
    # Eight codes always end on a whole byte.
    lead = rows.start * columns % 8
    stream = encoded.packed[(rows.start * columns - lead) * element.bits // 8 :]
    count = (rows.stop - rows.start) * columns
    return unpack(stream, element.bits, lead + count, element.code_type)[lead:].reshape(-1, columns)


def decode_rows(encoded: Encoded, rows: slice) -> Array:
    storage, columns = storage_of(encoded), matrix_shape(encoded)[1]

    def decode_block(block: slice) -> Array:
        block = slice(rows.start + block.start, rows.start + block.stop)
        scales, offsets = (
            None if part is None else _scale_rows(storage, part, block)
            for part in (encoded.scales, encoded.offsets)
        )
        return _values(storage, codes_of(encoded, block), scales, offsets)

    blocks = row_blocks(rows.stop - rows.start, columns)
    if len(blocks) == 1:
        return decode_block(blocks[0])
    values = np.empty((rows.stop - rows.start, columns), np.float32)
    thread_map(lambda block: np.copyto(values[block], decode_block(block)), blocks)
    return values


def encode(array: ArrayLike, dtype: str, *, scale: str = "tensor", fit: str = "absmax") -> Encoded:
    """Stores an array in a dtype. Its last axis is a matrix's inputs, along which groups run."""
    storage = Storage.of(dtype, scale, fit)
    matrix = Encoder(ArraySource(array), storage).encode()
    return Encoded(storage, np.shape(array), matrix.packed, matrix.scales, matrix.offsets)


def decode(encoded: Encoded) -> Array:
    """Gives the float32 values that the codes stand for, in the original shape."""
    if not isinstance(encoded, Encoded):
        raise InputError(f"decode takes what encode returns, not a {type(encoded).__name__}")
    return decode_rows(encoded, slice(0, matrix_shape(encoded)[0])).reshape(encoded.shape)
