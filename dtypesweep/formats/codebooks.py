"""ggml's IQ2 and IQ3 types, which round eight weights at once. docs/formats.md has their layout.

kernels/formats/codebook.h decodes them on a device, and encoders/codebook.h there is the twin of
this search, step for step.
"""

import importlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.formats.block_scalings import HalfWords, half_values, half_words
from dtypesweep.formats.elements import Element
from dtypesweep.formats.packing import pack, unpack
from dtypesweep.formats.scalings import Fitting, Scales
from dtypesweep.formats.search import reciprocal
from dtypesweep.parallel import spans

# The weights of one code, of one record, and of one float16 unit.
VECTOR, RECORD, BLOCK = 8, 32, 256
_COUNT_BITS = 4
# A block's largest guess becomes this multiplier, which leaves the search one step above it.
LARGEST_GUESS = 29
# Sizes are searched for in sixteenths of a level, so that every sum is exact in any order.
FINENESS, LARGEST_SIZE = 16, 127
_SCORES_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Codebook(Element):
    """A code is the indices of one or two entries, which give eight sizes, and then their signs."""

    ggml_name: str
    entries: int
    entry_width: int
    # With 7, the eighth sign makes the count of negative weights even.
    sign_bits: int
    # The weights that share an odd multiplier, and what the block's float16 is multiplied by.
    group: int
    step: float
    # A group's scale is first guessed as its mean size over the first, plus its peak over the
    # second. They are fitted to normal weights and to those with heavier tails.
    guess_divisors: tuple[float, float]
    # A level is an entry's size times the multiplier.
    level_bits = 11

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", self.record_bits // RECORD)

    @property
    def index_bits(self) -> int:
        return self.entries.bit_length() - 1

    @property
    def code_bits(self) -> int:
        return VECTOR // self.entry_width * self.index_bits + self.sign_bits

    @property
    def record_bits(self) -> int:
        return RECORD // VECTOR * self.code_bits + RECORD // self.group * _COUNT_BITS

    @property
    def tail_bits(self) -> int:
        """Counts those of a record beyond its whole bits a weight. They lie among the scales."""
        return self.record_bits % RECORD

    @cached_property
    def table(self) -> Array:
        """Gives the sizes [entries, entry_width]. The package is slow to import, so it waits."""
        kind = getattr(importlib.import_module("gguf.quants"), self.ggml_name)
        kind.init_grid()
        table: Array = kind.grid.reshape(self.entries, self.entry_width)
        return table

    @property
    def device_type(self) -> str:
        return f"Codebook<{self.index_bits}, {self.entry_width}, {self.sign_bits}, {self.group}>"

    @cached_property
    def device_definitions(self) -> dict[str, str]:
        words = self.table.astype(np.uint8).view("<u4").ravel()
        return {"CODEBOOK": "{" + ",".join(map(hex, words.tolist())) + "}"}

    @property
    def description(self) -> str:
        return f"{self.entry_width} sizes from {self.entries} entries, and signs"

    def codes(self, weights: Array, low: Array, high: Array) -> Array:
        raise TypeError("a weight has no code of its own")

    def levels(self, codes: Array) -> Array:
        raise TypeError("a weight has no code of its own")

    def indices_and_signs(self, codes: Array) -> tuple[Array, Array]:
        """Gives each code's indices, along a new last axis, and its stored signs."""
        shifts = np.arange(VECTOR // self.entry_width, dtype=np.uint32) * self.index_bits
        return codes[..., None] >> shifts & self.entries - 1, codes >> len(shifts) * self.index_bits

    def vectors(self, codes: Array) -> Array:
        """Gives each code's signed sizes, along a new last axis."""
        indices, signs = self.indices_and_signs(codes)
        if self.sign_bits < VECTOR:
            signs = signs | (np.bitwise_count(signs) & 1) << self.sign_bits
        is_negative = np.unpackbits(signs.astype(np.uint8)[..., None], -1, bitorder="little")
        sizes: Array = self.table.take(indices, 0).reshape(is_negative.shape)
        sizes.view(np.uint32)[...] |= is_negative.astype(np.uint32) << 31
        return sizes

    def scales(self, units: Array, counts: Array) -> Array:
        """Gives what multiplies each group's sizes."""
        steps = half_values(units).repeat(BLOCK // self.group, 1) * np.float32(self.step)
        scales: Array = steps * (2 * counts + 1).astype(np.float32)
        return scales

    def nearest_codes(self, sizes: Array, is_negative: Array, costs: Array | None = None) -> Array:
        """Takes [count, 8], and what an error costs in each of the eight places."""
        costs = np.ones(VECTOR, np.float32) if costs is None else costs
        pulls = sizes * costs
        if self.sign_bits < VECTOR:
            is_odd = np.bitwise_xor.reduce(is_negative, 1, keepdims=True)
            flipped = is_odd & (np.arange(VECTOR) == pulls.argmin(1, keepdims=True))
            pulls, is_negative = np.where(flipped, -pulls, pulls), is_negative ^ flipped
        signs = np.packbits(is_negative, 1, "little")[:, 0] & (1 << self.sign_bits) - 1
        codes: Array = signs.astype(np.uint32)
        for part in reversed(spans(VECTOR, self.entry_width)):
            # One product gives Σ pull × size − ½ Σ cost × size², which is highest for the nearest.
            scoring = np.vstack([self.table.T, np.square(self.table) @ costs[part] / -2])
            padded = np.pad(pulls[:, part], ((0, 0), (0, 1)), constant_values=1)
            codes <<= self.index_bits
            for rows in spans(len(codes), _SCORES_AT_ONCE // self.entries):
                codes[rows] |= (padded[rows] @ scoring).argmax(1).astype(np.uint32)
        return codes


@dataclass(frozen=True)
class Fields:
    """What some rows hold, with a row for each."""

    units: Array  # float16 words, one for each block
    counts: Array  # a group's multiplier is twice its count, plus one
    codes: Array


def _in_order(values: Array) -> Array:
    """Adds along the last axis from first to last, as a device does."""
    total: Array = np.cumsum(values, -1)[..., -1]
    return total


@dataclass(frozen=True)
class Records(HalfWords):
    """A block's words are its unit, and then a bit stream with the tails of its eight records."""

    book: Codebook
    block = BLOCK
    neighbours = 0, -1, 1, -2, 2

    def fixed_group(self, element: Element) -> int:
        return BLOCK

    def words(self, groups: int) -> int:
        return groups * (1 + BLOCK // RECORD * self.book.tail_bits // 16)

    def description(self, element: Element) -> str:
        return f"4-bit scale for {self.book.group}; float16 for 256"

    def device_type(self, element: Element) -> str:
        return f"Records<Format, {round(1 / self.book.step)}>"

    def affine(self, element: Element, scales: Scales) -> tuple[Array, None]:
        assert scales.words is not None
        return half_values(scales.words[:, :: self.words(1)]) * np.float32(self.book.step), None

    @property
    def _places(self) -> list[tuple[int, int]]:
        """Gives the first bit and the width of each of a record's codes, and then of its counts."""
        widths = [self.book.code_bits] * 4 + [_COUNT_BITS] * (RECORD // self.book.group)
        return [(sum(widths[:place]), width) for place, width in enumerate(widths)]

    def fields(self, bits: Array, scales: Scales) -> Fields:
        """`bits` has what the matrix's bit stream holds for each weight."""
        assert scales.words is not None
        book, rows, blocks = self.book, len(bits), scales.words.reshape(-1, self.words(1))
        records = np.zeros((book.bits + 2, bits.size // RECORD), np.uint64)
        records[: book.bits] = pack(bits, book.bits).view("<u4").reshape(-1, book.bits).T
        if book.tail_bits:
            tails = blocks[:, 1:].copy().view(np.uint8).ravel()
            kind = np.dtype("<u2" if book.tail_bits > 8 else "u1")
            records[book.bits] = unpack(tails, book.tail_bits, records.shape[1], kind)
        found = [
            (records[bit // 32] | records[bit // 32 + 1] << 32) >> bit % 32 & (1 << width) - 1
            for bit, width in self._places
        ]
        codes, counts = (np.stack(part, 1).astype(np.uint32) for part in (found[:4], found[4:]))
        return Fields(*(part.reshape(rows, -1) for part in (blocks[:, 0], counts, codes)))

    def stored(self, fields: Fields) -> tuple[Array, Scales]:
        book, rows, codes = self.book, len(fields.codes), fields.codes.reshape(-1, 4)
        records = np.zeros((book.bits + 2, len(codes)), np.uint64)
        values = *codes.T, *fields.counts.reshape(len(codes), -1).T
        for (bit, _), field in zip(self._places, values, strict=True):
            shifted = field.astype(np.uint64) << bit % 32
            records[bit // 32] |= shifted & 0xFFFFFFFF
            records[bit // 32 + 1] |= shifted >> 32
        stream = records[: book.bits].T.astype("<u4").ravel().view(np.uint8)
        bits = unpack(stream, book.bits, RECORD * len(codes), book.code_type).reshape(rows, -1)
        words = fields.units.reshape(-1, 1)
        if book.tail_bits:
            tails = records[book.bits].astype("<u2" if book.tail_bits > 8 else "u1")
            words = np.hstack(
                [words, pack(tails, book.tail_bits).view("<u2").reshape(len(words), -1)]
            )
        return bits, Scales(words.reshape(rows, -1))

    def as_levels(self, element: Element, codes: Array, scales: Scales) -> Array:
        fields = self.fields(codes, scales)
        levels = self.book.vectors(fields.codes).reshape(*fields.counts.shape, -1)
        levels *= (2 * fields.counts[..., None] + 1).astype(np.float32)
        return levels.reshape(codes.shape)

    def quantise(self, element: Element, rows: Array, fitting: Fitting) -> tuple[Array, Scales]:
        book = self.book
        groups = rows.reshape(len(rows), -1, book.group)
        sizes, is_negative = np.abs(groups), rows.reshape(-1, VECTOR) < 0
        of_mean, of_peak = map(np.float32, book.guess_divisors)
        guesses = _in_order(sizes) / (book.group * of_mean) + sizes.max(-1) / of_peak
        largest = guesses.reshape(-1, BLOCK // book.group).max(1)
        words = half_words(largest / np.float32(LARGEST_GUESS * book.step)).reshape(len(rows), -1)
        units = half_values(words).repeat(BLOCK // book.group, 1) * np.float32(book.step)
        nearest = np.rint((guesses * reciprocal(units) - 1) / 2)
        given = fitting.importance
        importance = np.float32(1) if given is None else given.astype("f4").reshape(-1, book.group)

        def tried(step: int) -> tuple[Array, Array, Array]:
            counts = np.clip(nearest + step, 0, 2**_COUNT_BITS - 1)
            scales = (units * (2 * counts + 1))[..., None]
            scaled = np.minimum(sizes * reciprocal(scales), LARGEST_SIZE).reshape(-1, VECTOR)
            codes = book.nearest_codes(np.rint(scaled * FINENESS) / FINENESS, is_negative)
            gaps = book.vectors(codes).reshape(groups.shape) * scales - groups
            return _in_order(gaps * importance * gaps), counts, codes.reshape(*counts.shape, -1)

        errors, counts, codes = map(np.array, zip(*map(tried, self.neighbours), strict=True))
        best = errors.argmin(0)[None]
        counts = np.take_along_axis(counts, best, 0)[0].astype(np.uint32)
        codes = np.take_along_axis(codes, best[..., None], 0).reshape(len(rows), -1)
        return self.stored(Fields(words, counts, codes))
