"""Matrices to packed codes and back, a block of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from dtypesweep.arrays import Array, as_array
from dtypesweep.errors import InputError, warn
from dtypesweep.formats.fit import Range, least_squares_range, round_trip, squared_error
from dtypesweep.formats.packing import pack, unpack
from dtypesweep.formats.scalings import Fitting, Scales, by_group, joined
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import BLOCK_ELEMENTS, row_blocks, thread_map

Quantise = Callable[[slice], tuple[Array, Scales]]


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
            columns = given.shape[-1] if given.ndim else 1
            self._array = given.astype(np.float32, copy=False).reshape(-1, columns)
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
    tensor_scale: float | None = None

    @property
    def dtype(self) -> str:
        return self._storage.dtype.name

    @property
    def scale(self) -> str | None:
        return self._storage.scale

    @property
    def nbytes(self) -> int:
        parts = self.packed, self.scales, self.offsets
        arrays = sum(part.nbytes for part in parts if part is not None)
        return arrays + 4 * (self.tensor_scale is not None)


def storage_of(encoded: Encoded) -> Storage:
    return encoded._storage


def arrays_of(encoded: Encoded) -> dict[str, Array]:
    """Gives all but the storage as named arrays, as dumps hold them."""
    parts = {"packed": encoded.packed, "scales": encoded.scales, "offsets": encoded.offsets}
    if encoded.tensor_scale is not None:
        parts["tensor_scale"] = np.array(encoded.tensor_scale, np.float32)
    return {"shape": np.array(encoded.shape)} | {k: v for k, v in parts.items() if v is not None}


def encoded_from(storage: Storage, arrays: dict[str, Array]) -> Encoded:
    tensor_scale = arrays["tensor_scale"].item() if "tensor_scale" in arrays else None
    parts = arrays["packed"], arrays.get("scales"), arrays.get("offsets")
    return Encoded(storage, tuple(arrays["shape"].tolist()), *parts, tensor_scale)


def matrix_shape(encoded: Encoded) -> tuple[int, int]:
    return int(np.prod(encoded.shape[:-1])), encoded.shape[-1] if encoded.shape else 1


def scales_of(encoded: Encoded, rows: slice) -> Scales:
    scales = Scales(encoded.scales, encoded.offsets, encoded.tensor_scale)
    return scales if encoded.scale == "tensor" else scales.of_rows(rows)


def _values(storage: Storage, codes: Array, scales: Scales) -> Array:
    factors, offsets = storage.scaling.affine(storage.element, scales)
    parts, levels = [], storage.scaling.as_levels(storage.element, codes, scales)
    for groups, values in by_group(levels, storage.group_width(codes.shape[1])):
        parts.append(values)
        # Only codes and scales that the encoder never writes can overflow.
        with np.errstate(over="ignore"):
            if factors is not None:
                values *= factors[:, groups, None]
        if offsets is not None:
            values += offsets[:, groups, None]
    return joined(parts)


def assemble(storage: Storage, shape: tuple[int, int], quantise: Quantise) -> Encoded:
    """Packs what `quantise` gives for each block of rows."""
    (rows, columns), bits = shape, storage.dtype.bits
    packed = np.empty(-(-rows * columns * bits // 8), np.uint8)

    def pack_block(block: slice) -> Scales:
        codes, scales = quantise(block)
        stream = pack(codes, bits)
        packed[block.start * columns * bits // 8 :][: len(stream)] = stream
        return scales

    blocks = thread_map(pack_block, row_blocks(rows, columns))
    blocks = blocks[:1] if storage.scale == "tensor" else blocks

    def stacked(parts: list[Array | None]) -> Array | None:
        present = [part for part in parts if part is not None]
        return np.concatenate(present) if present else None

    words, offsets = stacked([s.words for s in blocks]), stacked([s.offsets for s in blocks])
    return Encoded(storage, shape, packed, words, offsets, blocks[0].tensor_scale)


def _shifted(block: slice, first: int) -> slice:
    return slice(first + block.start, first + block.stop)


def take_rows(encoded: Encoded, rows: slice) -> Encoded:
    """Gives some rows as a matrix of their own."""

    def stored(block: slice) -> tuple[Array, Scales]:
        block = _shifted(block, rows.start)
        return codes_of(encoded, block), scales_of(encoded, block)

    return assemble(storage_of(encoded), (rows.stop - rows.start, matrix_shape(encoded)[1]), stored)


def clipped_extremes(source: MatrixSource, storage: Storage) -> tuple[float, float]:
    """Gives the matrix's range once saturated, with a warning if that changes it."""
    low, high = source.extremes
    limit = storage.limit
    if max(-low, high) > limit:
        warn(f"{source.name}: weights beyond ±{limit:.6g} saturate in {storage.dtype.name}")
    # Adding zero turns −0 into +0, so that the order of a reduction cannot show in a digest.
    return min(max(low, -limit), limit) + 0.0, min(max(high, -limit), limit) + 0.0


class Encoder:
    """Encodes any rows of one matrix, each as it would be in the whole."""

    def __init__(
        self, source: MatrixSource, storage: Storage, importance: Array | None = None
    ) -> None:
        self._source, self._storage = source, storage
        low, high = clipped_extremes(source, storage)
        self._saturates = (low, high) != source.extremes
        self._whole: Range = np.full((1, 1, 1), low, "f4"), np.full((1, 1, 1), high, "f4")
        search = storage.fit != "absmax"
        whole = self._fitted_whole() if storage.scale == "tensor" and search else self._whole
        width, one_scale = storage.group_width(source.shape[1]), storage.scale in (None, "tensor")
        self.fitting = Fitting(width, whole, one_scale, search, importance)

    def _read(self, rows: slice) -> Array:
        block, limit = self._source.read(rows), self._storage.limit
        return np.clip(block, -limit, limit) if self._saturates else block

    def _fitted_whole(self) -> Range:
        """Searches on a sample, and keeps the outcome only if the whole matrix agrees."""
        element, blocks = self._storage.element, row_blocks(*self._source.shape)
        stride = max(1, int(np.prod(self._source.shape)) // BLOCK_ELEMENTS) | 1
        sample = np.concatenate(thread_map(lambda r: self._read(r).flat[::stride], blocks))
        fitted = least_squares_range(element, sample[None, None], *self._whole)

        def gain(rows: slice) -> float:
            block = self._read(rows).reshape(1, 1, -1)
            trips = (round_trip(element, block, *ends) for ends in (self._whole, fitted))
            before, after = (squared_error(block, rounded).item() for rounded in trips)
            return float(before - after)

        return fitted if sum(thread_map(gain, blocks)) > 0 else self._whole

    def quantise(self, rows: slice) -> tuple[Array, Scales]:
        storage = self._storage
        return storage.scaling.quantise(storage.element, self._read(rows), self.fitting)

    def rounded(self, rows: slice) -> Array:
        """Gives what these rows decode to."""
        return _values(self._storage, *self.quantise(rows))

    def encode(self, rows: slice = slice(None)) -> Encoded:
        """Encodes all the rows, or some of them as a matrix of their own."""
        first, stop, _ = rows.indices(self._source.shape[0])
        shape = stop - first, self._source.shape[1]
        return assemble(self._storage, shape, lambda block: self.quantise(_shifted(block, first)))


def codes_of(encoded: Encoded, rows: slice) -> Array:
    element, columns = storage_of(encoded).element, matrix_shape(encoded)[1]
    # Eight codes always end on a whole byte.
    lead = rows.start * columns % 8
    stream = encoded.packed[(rows.start * columns - lead) * element.bits // 8 :]
    count = (rows.stop - rows.start) * columns
    return unpack(stream, element.bits, lead + count, element.code_type)[lead:].reshape(-1, columns)


def packed_rows(encoded: Encoded, rows: slice) -> Array:
    """Gives each row's codes as a bit stream of its own, filled to a whole byte with zeros."""
    bits, columns = storage_of(encoded).element.bits, matrix_shape(encoded)[1]
    if columns * bits % 8 == 0:
        return encoded.packed.reshape(-1, columns * bits // 8)[rows]
    codes = np.pad(codes_of(encoded, rows), ((0, 0), (0, -columns % 8)))
    return pack(codes, bits).reshape(len(codes), -1)[:, : -(-columns * bits // 8)]


def decode_rows(encoded: Encoded, rows: slice) -> Array:
    storage, columns = storage_of(encoded), matrix_shape(encoded)[1]

    def decode_block(block: slice) -> Array:
        block = _shifted(block, rows.start)
        return _values(storage, codes_of(encoded, block), scales_of(encoded, block))

    blocks = row_blocks(rows.stop - rows.start, columns)
    if len(blocks) == 1:
        return decode_block(blocks[0])
    values = np.empty((rows.stop - rows.start, columns), np.float32)
    thread_map(lambda block: np.copyto(values[block], decode_block(block)), blocks)
    return values


def encode(array: ArrayLike, dtype: str, *, scale: str = "tensor", fit: str = "absmax") -> Encoded:
    """Stores an array in a dtype. Its last axis is a matrix's inputs, along which groups run."""
    asked, source = Storage.of(dtype, scale, fit), ArraySource(array)
    if fit == "gptq":
        raise InputError("`fit='gptq'` needs a model's inputs, so an array alone cannot have it")
    storage = asked.for_columns(source.shape[1])
    if storage != asked:
        warn(
            f"{asked.dtype.name} needs rows that are multiples of {asked.scaling.block}, "
            f"so these of {source.shape[1]} are stored in {storage.dtype.name}"
        )
    return replace(Encoder(source, storage).encode(), shape=np.shape(array))


def decode(encoded: Encoded) -> Array:
    """Gives the float32 values that the codes stand for, in the original shape."""
    if not isinstance(encoded, Encoded):
        raise InputError(f"decode takes what encode returns, not a {type(encoded).__name__}")
    return decode_rows(encoded, slice(0, matrix_shape(encoded)[0])).reshape(encoded.shape)
