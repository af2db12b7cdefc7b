"""The operators that calibrate a model and round it: sampling, sums, factors and GPTQ's steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Generic, Self

from dtypesweep.arrays import Array
from dtypesweep.backends.operators import T
from dtypesweep.formats.codebooks import Codebook
from dtypesweep.formats.codec import MatrixSource
from dtypesweep.formats.elements import Element

# The most columns that `round_columns` takes, and rows that `factor_rows` does.
SPAN = 64


@dataclass(frozen=True)
class Batch(Generic[T]):
    """Matrices of one shape, one below another in `whole`. Two slices give a view of each."""

    whole: T
    count: int = 1
    # The rows of each member that are in view, if not all.
    visible: range | None = None

    @property
    def height(self) -> int:
        """Counts the rows from one member to the next."""
        return self.whole.shape[0] // self.count

    @property
    def rows(self) -> range:
        return range(self.height) if self.visible is None else self.visible

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.whole.shape[1]

    def __getitem__(self, index: tuple[slice, slice]) -> Self:
        return type(self)(self.whole[:, index[1]], self.count, self.rows[index[0]])

    def member(self, index: int) -> T:
        first = index * self.height + self.rows.start
        return self.whole[first : first + len(self.rows), :]

    def members(self, which: slice) -> Self:
        whole = self.whole[which.start * self.height : which.stop * self.height, :]
        return type(self)(whole, which.stop - which.start, self.visible)


class Resident(Generic[T]):
    """Weights on a backend that stand for a master's, with its range and so its tensor scale."""

    def __init__(self, master: MatrixSource, tensor: T, read: Callable[[T], Array]) -> None:
        self.name, self.shape, self.extremes = master.name, master.shape, master.extremes
        self.tensor, self._read = tensor, read

    def read(self, rows: slice) -> Array:
        return self._read(self.tensor[rows, :])


@dataclass(frozen=True, kw_only=True)
class Columns(Generic[T]):
    """C columns of matrices of R rows, transposed. kernels/common/batch.h has the same fields."""

    coupling: Batch[T]  # [C, C]: column j is pulled by the error of column i times entry (i, j)
    groups: Batch[T]  # [C, 1], int32: each column's row in the next two
    scales: Batch[T]  # [groups, R], as are offsets
    offsets: Batch[T] | None
    weights: Batch[T]  # [C, R], as are the rest
    pulls: Batch[T]  # from the columns outside: read, and cleared
    errors: Batch[T]  # weights less what they are rounded to: read, and replaced
    codes: Batch[T]  # int32: written

    def operands(self) -> list[Batch[T] | None]:
        return [getattr(self, field.name) for field in fields(self)]


class GenericCalibrationOperators(ABC, Generic[T]):
    def hold(self, source: MatrixSource) -> None:
        """Until the scope ends, to fetch or pack these master weights again costs no copying."""

    @abstractmethod
    def fetch(self, source: MatrixSource, rows: slice) -> T:
        """Gives master weights, which must be read before any more memory is taken."""

    @abstractmethod
    def diagonal(self, square: T) -> T:
        """Gives a view, as a column."""

    @abstractmethod
    def draw_tokens(self, logits: T, barred: T, uniform: T) -> Array:
        """Gives each row's first token at which the probabilities so far exceed `uniform`.

        `barred` has int32 tokens that the row may not draw, or −1, and their logits are
        overwritten. A row that is not finite gives −1.
        """

    @abstractmethod
    def column_sums(self, x: T, other: T | None) -> Array:
        """Gives two float64 rows: the sum of squares in each column of x − other, and its peak."""

    @abstractmethod
    def gram(self, left: Batch[T], right: Batch[T], out: Batch[T], factor: float = 1.0) -> None:
        """out += factor × leftᵀ · right. It takes half the time if `left is right`."""

    def coarse_gram(self, left: T, right: T, out: T) -> None:
        """As `gram`, but matrix cores round to bfloat16. If left is right, out is symmetric."""
        first = Batch(left)
        self.gram(first, first if left is right else Batch(right), Batch(out))

    @abstractmethod
    def factor_rows(self, squares: Batch[T], count: int, least_pivot: float) -> None:
        """Gives the last `count` rows of the lower triangular R with Rᵀ R = square, in place.

        The last columns get their mirror image. No R[j, j]² is under `least_pivot`.
        """

    @abstractmethod
    def take_columns(self, x: T, ids: T, limit: float, out: T) -> None:
        """Row i of `out` is column ids[i] of `x`, saturated at ±limit."""

    @abstractmethod
    def round_columns(self, element: Element, columns: Columns[T]) -> None:
        """Rounds each in turn, moved by all that pulls it over its own entry of `coupling`."""

    @abstractmethod
    def round_vectors(self, book: Codebook, columns: Columns[T], is_first_pass: bool) -> None:
        """Rounds each eight columns in turn. `codes` has a row for each eight.

        Each of the eight is moved as by `round_columns`, with those before it left unrounded. An
        error costs its entry of `coupling`, or in the first pass that squared. In later passes, a
        code is replaced only by one that lowers errorsᵀ × coupling × errors + 2 errorsᵀ × pulls.
        """

    @abstractmethod
    def pack_codes(self, codes: T, places: T, bits: int) -> Array:
        """Gives the bit stream of the matrix whose column j is row places[j] of `codes`."""
