"""A model's float32 master weights, which are read a block of rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.parallel import LARGE_BLOCK_ELEMENTS, row_blocks, thread_map, thread_stream
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.seeded import Numbers
from dtypesweep.spec.tensors import HEAD, TensorSpec


@dataclass(frozen=True, eq=False)
class Derivation:
    """Another tensor's rows and columns, taken from these places and then scaled."""

    base: "MasterTensor"
    row_places: Array | None = None
    column_places: Array | None = None
    row_factors: Array | None = None
    column_factors: Array | None = None

    def read(self, rows: slice) -> Array:
        if self.row_places is None:
            values = self.base.read(rows)
        else:
            places = self.row_places[rows]
            runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
            read = self.base._reader
            values = np.vstack([read(slice(int(run[0]), int(run[-1]) + 1)) for run in runs])
        if self.column_places is not None:
            values = values.take(self.column_places, 1)
        if self.row_factors is not None:
            values = values * self.row_factors[rows, None]
        return values if self.column_factors is None else values * self.column_factors


class MasterTensor:
    """Always a matrix: a vector is one row, and a convolution's middle axis is dropped."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        reader: Callable[[slice], Array],
        keep: bool = False,
    ) -> None:
        self.name, self._reader, self._keep = name, reader, keep
        self.shape = (shape[0], shape[-1]) if len(shape) > 1 else (1, shape[0])
        self.size = math.prod(shape)
        # What it is made from each time that it is read, if a device could do so as well.
        self.origin: Numbers | Derivation | None = None
        # The extremes are gathered by the first reading in order, to spare a pass.
        self._rows_seen, self._low, self._high = 0, math.inf, -math.inf

    @classmethod
    def of(cls, name: str, array: Array) -> "MasterTensor":
        matrix = array.reshape(len(array) if array.ndim > 1 else 1, -1)

        def reader(rows: slice) -> Array:
            with np.errstate(over="ignore", invalid="ignore"):
                return np.ascontiguousarray(matrix[rows], np.float32)

        return cls(name, array.shape, reader)

    @classmethod
    def drawn(
        cls, name: str, shape: tuple[int, ...], numbers: Numbers, keep: bool
    ) -> "MasterTensor":
        def reader(rows: slice) -> Array:
            columns = shape[-1]
            return numbers.read(rows.start * columns, rows.stop * columns).reshape(-1, columns)

        tensor = cls(name, shape, reader, keep)
        tensor.origin = None if keep else numbers
        return tensor

    def read(self, rows: slice = slice(None)) -> Array:
        if self._keep:
            self._keep = False
            self._reader = self.read().__getitem__
        start, stop, _ = rows.indices(self.shape[0])
        blocks = row_blocks(stop - start, self.shape[1], LARGE_BLOCK_ELEMENTS)
        if len(blocks) == 1 and self.knows_extremes:
            return self._reader(slice(start, stop))
        values = np.empty((stop - start, self.shape[1]), np.float32)

        def fill(block: slice) -> tuple[float, float]:
            values[block] = self._reader(slice(start + block.start, start + block.stop))
            return values[block].min(), values[block].max()

        self._note_rows(start, stop, np.array(thread_map(fill, blocks)))
        return values

    def stream(self) -> Iterator[tuple[slice, Array]]:
        """Gives every block of rows in order, while threads read those that follow."""
        if self._keep:
            yield slice(0, self.shape[0]), self.read()
            return

        def read_block(block: slice) -> tuple[slice, Array, Array]:
            values = self._reader(block)
            return block, values, np.array([values.min(), values.max()])

        blocks = row_blocks(*self.shape, LARGE_BLOCK_ELEMENTS)
        for block, values, ends in thread_stream(read_block, blocks):
            self._note_rows(block.start, block.stop, ends)
            yield block, values

    def _note_rows(self, start: int, stop: int, ends: Array) -> None:
        if start <= self._rows_seen < stop:
            self._low, self._high = ends.min(initial=self._low), ends.max(initial=self._high)
            self._rows_seen = stop

    def _derived(self, **vectors: Array) -> "MasterTensor":
        derivation = Derivation(self, **vectors)
        tensor = MasterTensor(self.name, self.shape, derivation.read)
        tensor.origin = derivation
        return tensor

    def scaled(self, factor: Array | float) -> "MasterTensor":
        """`factor` is one number, or one for each row of a matrix or each element of a vector."""
        if self.shape[0] == 1:
            return self._derived(column_factors=np.full(self.shape[1], factor, np.float32))
        return self._derived(row_factors=np.full(self.shape[0], factor, np.float32))

    def with_scaled_columns(self, factors: Array) -> "MasterTensor":
        return self._derived(column_factors=factors)

    def plus_one(self) -> "MasterTensor":
        return MasterTensor(self.name, self.shape, lambda rows: self.read(rows) + 1)

    def with_columns(self, places: Array) -> "MasterTensor":
        """`places` says where each column comes from."""
        return self._derived(column_places=places.astype(np.int32))

    def reordered(self, places: Array) -> "MasterTensor":
        """`places` says where each row of a matrix, or each element of a vector, comes from."""
        if self.shape[0] == 1:
            return self.with_columns(places)
        return self._derived(row_places=places.astype(np.int32))

    @property
    def knows_extremes(self) -> bool:
        return self._rows_seen == self.shape[0]

    def note_extremes(self, low: float, high: float) -> None:
        self._rows_seen, self._low, self._high = self.shape[0], low, high

    @property
    def extremes(self) -> tuple[float, float]:
        if not self.knows_extremes:
            for _ in self.stream():
                pass
        return float(self._low), float(self._high)


@dataclass(frozen=True, eq=False)
class Master:
    """`source` is what the user called it, and `identity` what it holds."""

    source: str
    identity: str
    architecture: Architecture
    tensors: dict[str, MasterTensor] = field(repr=False)
    random: bool = False
    # The files that were read for it, and warnings about them.
    files: tuple[Path, ...] = ()
    warnings: tuple[str, ...] = ()

    def spec(self, name: str) -> TensorSpec:
        return self.architecture.tensors[name]

    @cached_property
    def matrices(self) -> list[str]:
        """Names the swept tensors, in the order of the digest."""
        return [name for name in self.tensors if self.spec(name).swept]

    def first_to_take(self, name: str) -> str:
        """Names the first matrix that takes the same inputs as this one, which may be itself."""
        other = self.spec(name).inputs_of
        return f"{name.rsplit('.', 2)[0]}.{other}.weight" if other else name

    def in_any_expert(self, name: str) -> str:
        """Gives the name with `*` for its expert, if it has one."""
        return name.replace(f".experts.{self.spec(name).expert}.", ".experts.*.")

    @property
    def head(self) -> str:
        return HEAD if HEAD in self.tensors else self.architecture.embedding

    def layer(self, index: int) -> dict[str, str]:
        """Names within the layer, such as `mixer.in_proj.weight`, to full names."""
        prefix, names = self.architecture.layer_name(index), self.architecture.layer_tensors[index]
        return {name.removeprefix(f"{prefix}."): name for name in names if name in self.tensors}

    def expert_matrices(self, index: int) -> dict[str, list[str]]:
        """Names each matrix of a layer's experts with `*` for the expert, and in full for each."""
        stacked: dict[str, list[str]] = {}
        for name, spec in self.architecture.layer_tensors[index].items():
            if spec.swept and spec.expert is not None:
                stacked.setdefault(self.in_any_expert(name), []).append(name)
        return stacked
