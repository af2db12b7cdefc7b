"""The scalings of ggml's block formats and of NVFP4. docs/formats.md has their layouts."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.formats.elements import Element, Minifloat, NonLinear4, ratio, round_away
from dtypesweep.formats.packing import pack, unpack
from dtypesweep.formats.scalings import Fitting, Scales, Scaling
from dtypesweep.formats.search import GroupSearch, reciprocal

_LARGEST_HALF = float(np.finfo(np.float16).max)


def half_words(*values: Array) -> Array:
    """Gives [values' length, how many were given] float16 values, as their bits."""
    stacked = np.clip(np.stack(values, axis=1), -_LARGEST_HALF, _LARGEST_HALF)
    words: Array = stacked.astype("<f2").view("<u2")
    return words


def half_values(words: Array) -> Array:
    return words.view("<f2").astype(np.float32)


class HalfWords(Scaling):
    def word_type(self, element: Element) -> np.dtype[np.generic]:
        return np.dtype("<u2")

    def limit(self, element: Element) -> float:
        return _LARGEST_HALF


@dataclass(frozen=True)
class HalfScale(HalfWords):
    """32 weights share a float16 scale, and if they are unsigned, a float16 offset."""

    offset: bool = False
    block = 32

    def fixed_group(self, element: Element) -> int:
        return self.block

    def words(self, groups: int) -> int:
        return groups * (1 + self.offset)

    @property
    def multiplier_bits(self) -> int | None:
        # An offset of its own could be any number of units.
        return None if self.offset else np.finfo(np.float16).nmant + 1

    def description(self, element: Element) -> str:
        return f"float16 scale{', offset' * self.offset} for 32"

    def device_type(self, element: Element) -> str:
        return f"HalfScale<{int(self.offset)}>"

    def _as_ggml(self, element: Element, groups: GroupSearch) -> tuple[Array, Array]:
        """ggml rounds with the scale in float32, and only then stores it in float16."""
        weights, (low, high) = groups.weights, element.extreme_levels
        if self.offset:
            offset = weights.min(0)
            scale = (weights.max(0) - offset) / np.float32(high)
            levels = np.trunc((weights - offset) * reciprocal(scale) + np.float32(0.5))
            return levels, half_words(scale, offset)
        if element.bits == 8:
            scale = np.abs(weights).max(0) / np.float32(high)
            return round_away(weights * reciprocal(scale)), half_words(scale)
        scale = groups.extreme() / np.float32(low)
        levels = np.trunc(weights * reciprocal(scale) + np.float32(0.5 - low)) + np.float32(low)
        return levels, half_words(scale)

    def quantise(self, element: Element, rows: Array, fitting: Fitting) -> tuple[Array, Scales]:
        groups = GroupSearch(element, rows, self.block, fitting.importance)
        if not (fitting.search or isinstance(element, NonLinear4)):
            levels, words = self._as_ggml(element, groups)
            codes = element.nearest(levels).T
        else:
            found = groups.scale_and_offset(math.inf) if self.offset else (groups.scale(),)
            words = half_words(*found)
            codes = groups.codes(*half_values(words).T)
        return codes.reshape(rows.shape), Scales(words.reshape(len(rows), -1))

    def affine(self, element: Element, scales: Scales) -> tuple[Array, Array | None]:
        assert scales.words is not None
        values = half_values(scales.words)
        return (values[:, 0::2], values[:, 1::2]) if self.offset else (values, None)


@dataclass(frozen=True)
class TwoLevel(HalfWords):
    """A group's scale is a small integer times its block's float16, and so is minus its offset.

    Where there is no offset, the integer is signed.
    """

    group: int
    scale_bits: int
    offset_bits: int = 0
    block = 256
    neighbours = 0, -1, 1

    @property
    def _groups(self) -> int:
        return self.block // self.group

    @property
    def _halves(self) -> int:
        return 2 if self.offset_bits else 1

    @property
    def _entry_bits(self) -> int:
        return self.scale_bits + self.offset_bits

    @property
    def _block_words(self) -> int:
        return self._halves + self._groups * self._entry_bits // 16

    def fixed_group(self, element: Element) -> int:
        return self.group

    def words(self, groups: int) -> int:
        return groups // self._groups * self._block_words

    @property
    def multiplier_bits(self) -> int:
        return self.scale_bits if self.offset_bits else self.scale_bits - 1

    def description(self, element: Element) -> str:
        what = "scale, offset" if self.offset_bits else "scale"
        return f"{self.scale_bits}-bit {what} for {self.group}; float16 for 256"

    def device_type(self, element: Element) -> str:
        return f"TwoLevel<{self._groups}, {self.scale_bits}, {self.offset_bits}>"

    def fields(self, words: Array) -> tuple[Array, Array, Array]:
        """Gives each block's float16 words, and its groups' integers for scale and for offset."""
        blocks = words.reshape(-1, self._block_words)
        stream = np.ascontiguousarray(blocks[:, self._halves :]).view(np.uint8).reshape(-1)
        entry_type = np.dtype("<u2" if self._entry_bits > 8 else "u1")
        entries = unpack(stream, self._entry_bits, len(blocks) * self._groups, entry_type)
        entries = entries.astype(np.int16).reshape(len(blocks), -1)
        scales = entries & ((1 << self.scale_bits) - 1)
        if not self.offset_bits:
            scales -= (scales >> (self.scale_bits - 1)) << self.scale_bits
        return blocks[:, : self._halves], scales, entries >> self.scale_bits

    def _units(self, values: Array, low: int, high: int) -> tuple[Array, list[Array]]:
        """Gives each block's float16 unit, and the counts of it that lie nearest to each value."""
        blocks = values.reshape(-1, self._groups)
        place = np.abs(blocks).argmax(1) if low else blocks.argmax(1)
        wanted = np.take_along_axis(blocks, place[:, None], 1)[:, 0] / np.float32(low or high)
        words = half_words(wanted)[:, 0]
        # A unit that was rounded down, as a subnormal can be by much, could not reach the extreme.
        words += np.abs(half_values(words)) < np.minimum(np.abs(wanted), _LARGEST_HALF)
        unit = half_values(words).repeat(self._groups)
        counts = np.rint(values * reciprocal(unit))
        return unit, [np.clip(counts + step, low, high) for step in self.neighbours]

    def quantise(self, element: Element, rows: Array, fitting: Fitting) -> tuple[Array, Scales]:
        groups = GroupSearch(element, rows, self.group, fitting.importance)
        if self.offset_bits:
            scale, offset = groups.scale_and_offset(most_offset=0)
            most_scale, most_offset = 2**self.scale_bits - 1, 2**self.offset_bits - 1
            found = [self._units(scale, 0, most_scale), self._units(-offset, 0, most_offset)]
        else:
            half = 2 ** (self.scale_bits - 1)
            found = [self._units(groups.scale(), -half, half - 1)]
        units = [unit for unit, _ in found]

        def affine(counts: Array) -> tuple[Array, Array | None]:
            return units[0] * counts[0], -units[1] * counts[1] if self.offset_bits else None

        choices = np.array([*itertools.product(*(counts for _, counts in found))])
        best = groups.best_of(map(affine, choices))
        counts = np.take_along_axis(choices, best[None, None], 0)[0]
        integers = counts.astype(np.int16) & ((1 << self.scale_bits) - 1)
        entries = integers[0] | (integers[1] << self.scale_bits if self.offset_bits else 0)
        stream = pack(entries.astype("<u2" if self._entry_bits > 8 else "u1"), self._entry_bits)
        halves = half_words(*(unit[:: self._groups] for unit in units))
        words = np.hstack([halves, stream.view("<u2").reshape(len(halves), -1)])
        codes = groups.codes(*affine(counts))
        return codes.reshape(rows.shape), Scales(words.reshape(len(rows), -1))

    def affine(self, element: Element, scales: Scales) -> tuple[Array, Array | None]:
        assert scales.words is not None
        halves, scale_counts, offset_counts = self.fields(scales.words)
        units, shape = half_values(halves), (len(scales.words), -1)
        offsets = (-(units[:, 1:] * offset_counts)).reshape(shape) if self.offset_bits else None
        return (units[:, :1] * scale_counts).reshape(shape), offsets


@dataclass(frozen=True)
class Fp8Scale(Scaling):
    """NVFP4: 16 weights share an e4m3 scale, and the matrix has one more in float32."""

    has_tensor_scale = True
    neighbours = 0, -2, -1, 1, 2, 3, 4, 5
    _GROUP = 16
    _SCALE = Minifloat(4, 3, 7, "NAN_AT_TOP")
    _LARGEST_CODE = 0x7E

    def fixed_group(self, element: Element) -> int:
        return self._GROUP

    def word_type(self, element: Element) -> np.dtype[np.generic]:
        return np.dtype("u1")

    def description(self, element: Element) -> str:
        return "e4m3 scale for 16; float32 for the tensor"

    @property
    def multiplier_bits(self) -> int:
        return self._SCALE.level_bits

    def device_type(self, element: Element) -> str:
        return "Fp8Scale"

    def tensor_scale(self, element: Element, fitting: Fitting) -> float:
        largest = np.float32(element.extreme_levels[1]) * self._SCALE.largest
        return float(np.abs(fitting.whole).max() / largest)

    def quantise(self, element: Element, rows: Array, fitting: Fitting) -> tuple[Array, Scales]:
        largest = np.float32(element.extreme_levels[1])
        tensor_scale = np.full(1, self.tensor_scale(element, fitting), np.float32)
        short = -rows.shape[1] % self._GROUP
        padded = np.pad(rows, ((0, 0), (0, short)))
        grouped = padded.reshape(-1, self._GROUP)
        words = self._SCALE.nearest(ratio(np.abs(grouped).max(1) / largest, tensor_scale))
        if fitting.search:
            given = fitting.importance
            importance = None if given is None else np.pad(given, (0, short))
            # The search's squares would overflow, were the weights not brought near to 1.
            groups = GroupSearch(element, ratio(padded, tensor_scale), self._GROUP, importance)
            steps = np.array(self.neighbours, np.int16)[:, None]
            choices = np.clip(words + steps, 0, self._LARGEST_CODE).astype(np.uint8)
            best = groups.best_of((self._SCALE.levels(choice), None) for choice in choices)
            words = np.take_along_axis(choices, best[None], 0)[0]
        codes = element.nearest(ratio(grouped, self._SCALE.levels(words)[:, None] * tensor_scale))
        scales = Scales(words.reshape(len(rows), -1), None, tensor_scale.item())
        return codes.reshape(padded.shape)[:, : rows.shape[1]], scales

    def affine(self, element: Element, scales: Scales) -> tuple[Array, None]:
        assert scales.words is not None
        return self._SCALE.levels(scales.words) * np.float32(scales.tensor_scale), None
