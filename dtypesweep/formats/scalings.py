"""How a dtype's scales are chosen and stored. kernels/formats/scalings.h reads them on a device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.formats.elements import Element
from dtypesweep.formats.fit import Range, least_squares_range


@dataclass(frozen=True)
class Scales:
    """What is stored beside the codes of some rows."""

    words: Array | None
    offsets: Array | None = None
    tensor_scale: float | None = None

    def of_rows(self, rows: slice) -> "Scales":
        words, offsets = (
            None if part is None else part[rows] for part in (self.words, self.offsets)
        )
        return Scales(words, offsets, self.tensor_scale)


@dataclass(frozen=True)
class Fitting:
    """How to choose the scales of some rows of a matrix."""

    group_width: int
    # The range of the whole matrix, and whether that is the only range there is.
    whole: Range
    one_scale: bool
    # Whether to search for the least squared error, and what each column's errors weigh in it.
    search: bool
    importance: Array | None = None


def by_group(block: Array, width: int) -> list[tuple[slice, Array]]:
    """Gives the whole groups, then a short last one, as their slice and [rows, groups, width]."""
    rows, columns = block.shape
    whole, left = divmod(columns, width)
    edge = whole * width
    parts = [(slice(0, whole), block[:, :edge].reshape(rows, whole, width))]
    if left:
        parts.append((slice(whole, whole + 1), block[:, None, edge:]))
    return parts


def joined(parts: list[Array]) -> Array:
    flat = [part.reshape(len(part), -1) for part in parts]
    return flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)


class Scaling(ABC):
    # Rows must be a multiple of this, or the dtype falls back.
    block = 1
    has_tensor_scale = False
    # The stored scales that a search tries, as steps from the nearest.
    neighbours: tuple[int, ...] = (0,)

    @abstractmethod
    def fixed_group(self, element: Element) -> int | None:
        """Gives the inputs that share a scale, if the format leaves no choice."""

    @abstractmethod
    def word_type(self, element: Element) -> np.dtype[np.generic] | None:
        """Gives the type of what is stored, or None for a dtype that has no scales."""

    def words(self, groups: int) -> int:
        """Counts the words that hold the scales of this many groups."""
        return groups

    def stores_offsets(self, element: Element) -> bool:
        """Says whether offsets are an array of their own."""
        return False

    def adds_bits(self, element: Element) -> bool:
        """Says whether a scaled level can have more significant bits than the level."""
        return True

    @property
    def multiplier_bits(self) -> int | None:
        """Counts the significant bits of a scale over its block's unit, if float16 holds them."""
        return None

    def limit(self, element: Element) -> float:
        return element.limit

    def tensor_scale(self, element: Element, fitting: Fitting) -> float | None:
        return None

    @abstractmethod
    def description(self, element: Element) -> str: ...

    @abstractmethod
    def device_type(self, element: Element) -> str:
        """Names the type in kernels/formats/scalings.h."""

    @abstractmethod
    def quantise(self, element: Element, rows: Array, fitting: Fitting) -> tuple[Array, Scales]:
        """Gives the rows' codes and scales. No row's depend on the other rows."""

    def as_levels(self, element: Element, codes: Array, scales: Scales) -> Array:
        """Gives a new float32 array, of what the scales multiply."""
        return element.levels(codes)

    @abstractmethod
    def affine(self, element: Element, scales: Scales) -> tuple[Array | None, Array | None]:
        """Gives each group's scale and offset in float32, as [rows or 1, groups]."""


@dataclass(frozen=True)
class ByRange(Scaling):
    """The element's own rule, from each group's range."""

    def fixed_group(self, element: Element) -> int | None:
        return element.block

    def word_type(self, element: Element) -> np.dtype[np.generic] | None:
        return {0: None, 1: np.dtype("u1"), 4: np.dtype("<f4")}[element.scale_bytes]

    def stores_offsets(self, element: Element) -> bool:
        return element.has_offset

    def adds_bits(self, element: Element) -> bool:
        # The others have no scale, or a power of two.
        return self.word_type(element) == np.float32

    def description(self, element: Element) -> str:
        if element.block:
            return f"2^n for {element.block}"
        return "scale, offset" if element.has_offset else "scale" if element.scale_bytes else "none"

    def device_type(self, element: Element) -> str:
        return "ByRange<Format>"

    def _range(
        self, element: Element, groups: Array, fitting: Fitting, weights: Array | None
    ) -> Range:
        if fitting.one_scale:
            return fitting.whole
        low, high = groups.min(-1, keepdims=True) + 0.0, groups.max(-1, keepdims=True) + 0.0
        if not fitting.search:
            return low, high
        return least_squares_range(element, groups, low, high, weights)

    def quantise(self, element: Element, rows: Array, fitting: Fitting) -> tuple[Array, Scales]:
        parts = [part for _, part in by_group(rows, fitting.group_width)]
        importances: list[Array | None] = [None] * len(parts)
        if fitting.importance is not None:
            grouped = by_group(fitting.importance[None], fitting.group_width)
            importances = [part for _, part in grouped]
        weighted = zip(parts, importances, strict=True)
        ranges = [self._range(element, part, fitting, weights) for part, weights in weighted]
        codes = joined([element.codes(p, *ends) for p, ends in zip(parts, ranges, strict=True)])
        low, high = (joined(list(ends)) for ends in zip(*ranges, strict=True))
        words = element.scales(low, high) if element.scale_bytes else None
        return codes, Scales(words, element.offsets(low, high) if element.has_offset else None)

    def affine(self, element: Element, scales: Scales) -> tuple[Array | None, Array | None]:
        return None if scales.words is None else element.factors(scales.words), scales.offsets


BY_RANGE = ByRange()
