"""What GPTQ rounds a matrix to: its scales, which are fitted first, and codes for them."""

from abc import ABC, abstractmethod

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.calibration import Columns
from dtypesweep.backends.operators import Tensor
from dtypesweep.formats.codebooks import VECTOR, Fields, Records
from dtypesweep.formats.codec import Encoded, MatrixSource, assemble, codes_of, scales_of
from dtypesweep.formats.scalings import Scales
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import row_blocks, thread_map


class Grid(ABC):
    # The columns of one code, and those that share a scale.
    code_width = 1
    group_width: int

    def __init__(self, backend: Backend, source: MatrixSource, storage: Storage) -> None:
        self._backend, self._shape, self.storage = backend, source.shape, storage
        self._parts: list[Array] = []

    @abstractmethod
    def affine(self, rows: slice) -> list[Array]:
        """Gives these rows' scales, and their offsets if there are any, in float32."""

    @abstractmethod
    def round(self, columns: Columns[Tensor], is_first_pass: bool) -> None: ...

    @abstractmethod
    def add_rows(self, codes: Tensor, places: Array) -> None:
        """Takes the next rows, transposed: their code j is row places[j] of `codes`."""

    @abstractmethod
    def encoded(self) -> Encoded: ...


class _Levels(Grid):
    def __init__(
        self, backend: Backend, source: MatrixSource, storage: Storage, importance: Array
    ) -> None:
        super().__init__(backend, source, storage)
        self.group_width = storage.group_width(source.shape[1])
        self._scales = backend.fit_scales(source, storage, importance)

    def affine(self, rows: slice) -> list[Array]:
        storage = self.storage
        own = self._scales if storage.scale == "tensor" else self._scales.of_rows(rows)
        return [part for part in storage.scaling.affine(storage.element, own) if part is not None]

    def round(self, columns: Columns[Tensor], is_first_pass: bool) -> None:
        self._backend.calibration.round_columns(self.storage.element, columns)

    def add_rows(self, codes: Tensor, places: Array) -> None:
        ids, bits = self._backend.upload(places[:, None]), self.storage.dtype.bits
        self._parts.append(self._backend.calibration.pack_codes(codes, ids, bits))

    def encoded(self) -> Encoded:
        stream = np.concatenate(self._parts) if self._parts[1:] else self._parts[0]
        scales = self._scales.words, self._scales.offsets, self._scales.tensor_scale
        return Encoded(self.storage, self._shape, stream, *scales)


class _Vectors(Grid):
    """A codebook's multipliers lie among its codes, so the matrix is put together anew."""

    code_width = VECTOR

    def __init__(
        self, backend: Backend, source: MatrixSource, storage: Storage, importance: Array
    ) -> None:
        super().__init__(backend, source, storage)
        records = storage.scaling
        assert isinstance(records, Records)
        self._records, self.group_width = records, records.book.group
        nearest = backend.encode(source, storage, importance)

        def units_and_counts(rows: slice) -> tuple[Array, Array]:
            fields = records.fields(codes_of(nearest, rows), scales_of(nearest, rows))
            return fields.units, fields.counts.astype(np.uint8)

        blocks = thread_map(units_and_counts, row_blocks(*source.shape))
        self._units, self._counts = map(np.vstack, zip(*blocks, strict=True))

    def affine(self, rows: slice) -> list[Array]:
        return [self._records.book.scales(self._units[rows], self._counts[rows])]

    def round(self, columns: Columns[Tensor], is_first_pass: bool) -> None:
        self._backend.calibration.round_vectors(self._records.book, columns, is_first_pass)

    def add_rows(self, codes: Tensor, places: Array) -> None:
        self._parts.append(self._backend.read(codes).view(np.uint32)[places])

    def encoded(self) -> Encoded:
        codes = np.hstack(self._parts).T

        def stored(rows: slice) -> tuple[Array, Scales]:
            return self._records.stored(Fields(self._units[rows], self._counts[rows], codes[rows]))

        return assemble(self.storage, self._shape, stored)


def fit_grid(backend: Backend, source: MatrixSource, storage: Storage, importance: Array) -> Grid:
    kind = _Vectors if isinstance(storage.scaling, Records) else _Levels
    return kind(backend, source, storage, importance)
