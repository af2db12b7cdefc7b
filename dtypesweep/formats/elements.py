"""How each kind of element rounds a weight. kernels/formats/elements.h has the twin of each.

A weight's value is `level(code) × scale + offset`. Codes are unsigned integers of the element's
width. `nearest` rounds under any scale. `codes` and `scales` are the element's own rule, in which
the scale and offset follow from the range `low … high` of the weight's group.

The small floats are written out here because the reference decodes them with ml_dtypes, and the two
sides must share nothing.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from dtypesweep.arrays import Array

# Weights of scaled dtypes are clipped to this, so that `high - low` stays finite.
SCALED_LIMIT = 2.0**126
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
# Above this width float32 cannot count the codes, so they are computed in float64.
NARROW_BITS = 16
_E8M0_BIAS = 127


def round_away(values: Array) -> Array:
    """Adds the largest number below a half: adding a half itself would carry 0.49999997 to 1."""
    half = values.dtype.type(0.5)
    values += np.copysign(np.nextafter(half, values.dtype.type(0)), values)
    return np.trunc(values, out=values)


def ratio(values: Array, divisor: Array) -> Array:
    """values / divisor, and +0 where the divisor is zero."""
    with np.errstate(over="ignore"):
        if divisor.all():
            return values / divisor
        quotient = values / np.where(divisor == 0, 1, divisor)
    return np.where(divisor == 0, 0, quotient)


def largest_size(low: Array, high: Array) -> Array:
    return np.maximum(np.abs(low), np.abs(high))


def _among_floats(values: Array, mantissa: int, lowest_exponent: int) -> tuple[Array, Array]:
    binade = np.maximum(values.view(np.int32) & 0x7F800000, 127 + lowest_exponent << 23)
    step = binade.view(np.float32) * np.float32(2.0**-mantissa)
    below = np.floor(values / step) * step
    return below, below + step


def _largest_float64_up_to(count: int) -> float:
    return float(count) if int(float(count)) <= count else float(np.nextafter(float(count), 0))


class Element(ABC):
    bits: int
    scale_bytes = 4
    has_offset = False
    # A block size that the format fixes, whatever scale was asked for.
    block: int | None = None

    @property
    def limit(self) -> float:
        """Weights beyond this magnitude saturate."""
        return SCALED_LIMIT

    @property
    def code_type(self) -> np.dtype[Any]:
        return np.dtype(f"<u{-(-self.bits // 8)}" if self.bits <= 64 else "V16")

    @property
    @abstractmethod
    def level_bits(self) -> int:
        """Counts the significant bits that a level can have."""

    @property
    @abstractmethod
    def device_type(self) -> str:
        """Names the type in kernels/formats/elements.h."""

    @property
    def device_definitions(self) -> dict[str, str]:
        """Gives what that type needs to have defined."""
        return {}

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def codes(self, weights: Array, low: Array, high: Array) -> Array: ...

    @abstractmethod
    def levels(self, codes: Array) -> Array:
        """Gives a new float32 array."""

    def offsets(self, low: Array, high: Array) -> Array:
        """Applies only with `has_offset`."""
        return low

    def nearest(self, scaled: Array) -> Array:
        """Gives the codes whose levels are nearest. It may overwrite `scaled`."""
        ends = np.ones(1, np.float32)
        return self.codes(scaled, -ends, ends)

    def nearest_levels(self, scaled: Array) -> Array:
        """Rounds to the nearest levels, which the searches do very often. It may overwrite too."""
        return self.levels(self.nearest(scaled))

    def neighbours(self, scaled: Array) -> tuple[Array, Array]:
        """Gives the levels on either side, for an element of up to 16 bits."""
        levels = np.sort(self.levels(np.arange(1 << self.bits, dtype=self.code_type)))
        place = np.clip(np.searchsorted(levels, scaled), 1, len(levels) - 1)
        return levels[place - 1], levels[place]

    def scales(self, low: Array, high: Array) -> Array:
        """Gives the scales as they are stored."""
        return largest_size(low, high)

    @cached_property
    def extreme_levels(self) -> tuple[float, float]:
        low, high = self.nearest_levels(np.array([-1e9, 1e9], np.float32)).tolist()
        return low, high

    def factors(self, scales: Array) -> Array:
        """Turns stored scales into float32."""
        return scales


@dataclass(frozen=True)
class Plain(Element):
    """A float or complex type of NumPy, with no scale."""

    type_name: str
    scale_bytes = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", np.dtype(self.type_name).itemsize * 8)

    @property
    def limit(self) -> float:
        return float(np.finfo(self.type_name).max)

    @property
    def level_bits(self) -> int:
        return min(int(np.finfo(self.type_name).nmant) + 1, 24)

    @property
    def device_type(self) -> str:
        return self.type_name.capitalize()

    @property
    def description(self) -> str:
        return "real part" if np.dtype(self.type_name).kind == "c" else "float"

    def codes(self, weights: Array, low: Array, high: Array) -> Array:
        return weights.astype(self.type_name).view(self.code_type)

    def levels(self, codes: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return codes.view(self.type_name).real.astype(np.float32)

    def neighbours(self, scaled: Array) -> tuple[Array, Array]:
        facts = np.finfo(self.type_name)
        return _among_floats(scaled, int(facts.nmant), int(facts.minexp))


@dataclass(frozen=True)
class Bfloat16(Element):
    """The upper half of a float32, with no scale."""

    bits = 16
    scale_bytes = 0
    level_bits = 8
    limit = (2 - 2.0**-7) * 2.0**127
    device_type = "Bfloat16"
    description = "float"

    def codes(self, weights: Array, low: Array, high: Array) -> Array:
        bits = weights.view(np.uint32)
        rounded: Array = bits + (bits >> 16 & 1) + 0x7FFF
        return (rounded >> 16).astype(np.uint16)

    def levels(self, codes: Array) -> Array:
        bits: Array = codes.astype(np.uint32) << 16
        return bits.view(np.float32)

    def neighbours(self, scaled: Array) -> tuple[Array, Array]:
        return _among_floats(scaled, 7, -126)


@dataclass(frozen=True)
class Minifloat(Element):
    """A float of 8 bits or fewer, scaled so that its largest finite value is the group's."""

    exponent: int
    mantissa: int
    bias: int
    specials: Literal["FINITE", "IEEE", "NAN_AT_TOP", "NAN_FOR_NEGATIVE_ZERO"] = "FINITE"

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", 1 + self.exponent + self.mantissa)

    @cached_property
    def _table(self) -> Array:
        steps = 1 << self.mantissa
        field, fraction = np.divmod(np.arange(1 << (self.bits - 1)), steps)
        sizes = (fraction / steps + (field > 0)) * 2.0 ** (np.maximum(field, 1) - self.bias)
        if self.specials == "IEEE":
            sizes[-steps:] = [np.inf] + [np.nan] * (steps - 1)
        if self.specials == "NAN_AT_TOP":
            sizes[-1] = np.nan
        table = np.concatenate([sizes, -sizes]).astype(np.float32)
        if self.specials == "NAN_FOR_NEGATIVE_ZERO":
            table[len(sizes)] = np.nan
        return table

    @cached_property
    def largest(self) -> np.float32:
        return np.float32(self._table[np.isfinite(self._table)].max())

    @property
    def level_bits(self) -> int:
        return self.mantissa + 1

    @property
    def device_type(self) -> str:
        return f"Minifloat<{self.exponent}, {self.mantissa}, {self.bias}, {self.specials}>"

    @property
    def description(self) -> str:
        return f"e{self.exponent}m{self.mantissa}, to {self.largest:g}"

    def scales(self, low: Array, high: Array) -> Array:
        return largest_size(low, high) / self.largest

    def codes(self, weights: Array, low: Array, high: Array) -> Array:
        return self.nearest(ratio(weights, self.factors(self.scales(low, high))))

    def nearest(self, scaled: Array) -> Array:
        negative = np.signbit(scaled)
        size = np.minimum(np.abs(scaled, out=scaled), self.largest, out=scaled)
        # Adding a power of two whose last place is the format's step there rounds to nearest even,
        # and leaves the count of steps in the low bits. Subnormals have the lowest binade's step.
        lowest, dropped = (128 - self.bias) << 23, 23 - self.mantissa
        binade = np.maximum(size.view(np.int32) & 0x7F800000, lowest)
        anchor = binade + (dropped << 23)
        steps = (size + anchor.view(np.float32)).view(np.int32) - anchor
        codes: Array = (steps + ((binade - lowest) >> dropped)).astype(np.uint8)
        if self.specials == "NAN_FOR_NEGATIVE_ZERO":
            negative &= codes != 0
        codes |= negative.view(np.uint8) * np.uint8(1 << (self.bits - 1))
        return codes

    def levels(self, codes: Array) -> Array:
        return self._table.take(codes, mode="wrap")

    def neighbours(self, scaled: Array) -> tuple[Array, Array]:
        return _among_floats(scaled, self.mantissa, 1 - self.bias)


@dataclass(frozen=True)
class Microscaled(Minifloat):
    """OCP MX: blocks of 32 minifloats share a power of two, stored in one byte (E8M0)."""

    scale_bytes = 1
    block = 32

    @property
    def device_type(self) -> str:
        return f"Microscaled<{super().device_type}>"

    @property
    def description(self) -> str:
        return f"OCP MX e{self.exponent}m{self.mantissa}"

    def scales(self, low: Array, high: Array) -> Array:
        top_exponent = largest_size(low, high).view(np.int32) >> 23
        largest_exponent = int(np.log2(self.largest))
        return np.maximum(top_exponent - largest_exponent, 0).astype(np.uint8)

    def factors(self, scales: Array) -> Array:
        return np.ldexp(np.float32(1), scales.astype(np.int32) - _E8M0_BIAS)


# QLoRA's levels (Dettmers et al., arXiv 2305.14314).
# fmt: off
_NF4_LEVELS = np.array([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
], np.float32)
# fmt: on


@dataclass(frozen=True)
class NormalFloat4(Element):
    bits = 4
    level_bits = 24
    device_type = "NormalFloat4"
    description = "QLoRA's 16 levels"

    @cached_property
    def _thresholds(self) -> Array:
        """Gives the last float32 that is no nearer to the upper of two neighbouring levels."""
        middles = (_NF4_LEVELS[:-1].astype(np.float64) + _NF4_LEVELS[1:]) / 2
        rounded = middles.astype(np.float32)
        return np.where(rounded > middles, np.nextafter(rounded, np.float32(-2)), rounded)

    def codes(self, weights: Array, low: Array, high: Array) -> Array:
        top = largest_size(low, high)
        scaled = ratio(weights, top)
        codes = np.zeros(scaled.shape, np.uint8)
        for threshold in self._thresholds:
            codes += (scaled > threshold).view(np.uint8)
        return codes if top.all() else codes * (top != 0)

    def levels(self, codes: Array) -> Array:
        return _NF4_LEVELS.take(codes, mode="wrap")


# The levels of ggml's IQ4 types, which lie closer together near zero.
_IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
# Levels are whole numbers, so the nearest is the same all through each step of a half from -128.
_IQ4_CODES = np.abs(np.arange(-127.75, 128, 0.5)[:, None] - _IQ4_LEVELS).argmin(1).astype(np.uint8)


@dataclass(frozen=True)
class NonLinear4(Element):
    bits = 4
    level_bits = 7
    device_type = "NonLinear4"
    description = "ggml's 16 uneven levels"

    def scales(self, low: Array, high: Array) -> Array:
        return largest_size(low, high) / -_IQ4_LEVELS[:1]

    def codes(self, weights: Array, low: Array, high: Array) -> Array:
        return self.nearest(ratio(weights, self.scales(low, high)))

    def nearest(self, scaled: Array) -> Array:
        np.minimum(np.maximum(scaled, -128, out=scaled), 127, out=scaled)
        scaled += 128
        scaled *= 2
        codes: Array = _IQ4_CODES.take(scaled.astype(np.intp), mode="wrap")
        return codes

    def levels(self, codes: Array) -> Array:
        return _IQ4_LEVELS.take(codes, mode="wrap")


@dataclass(frozen=True)
class _Integer(Element):
    bits: int

    def __post_init__(self) -> None:
        if self.bits not in (*range(2, NARROW_BITS + 1), 32, 64):
            raise ValueError(f"an integer has 2 to {NARROW_BITS}, 32 or 64 bits, not {self.bits}")

    @property
    def level_bits(self) -> int:
        return min(self.bits, 24)

    @property
    def device_type(self) -> str:
        return f"{type(self).__name__}<{self.bits}>"

    @property
    def _arithmetic(self) -> type[np.floating[Any]]:
        return np.float32 if self.bits <= NARROW_BITS else np.float64

    @property
    @abstractmethod
    def level_range(self) -> tuple[int, int]: ...

    def nearest_levels(self, scaled: Array) -> Array:
        low, high = self.level_range
        # Two calls, because np.clip is slow to start, and GPTQ rounds one column at a time.
        np.minimum(np.maximum(scaled, low, out=scaled), high, out=scaled)
        levels: Array = np.rint(scaled, out=scaled)
        return levels

    def neighbours(self, scaled: Array) -> tuple[Array, Array]:
        below = np.floor(scaled)
        return below, below + 1

    def _step(self, extent: Array, steps: int) -> Array:
        step: Array = extent.astype(self._arithmetic) / self._arithmetic(steps)
        return step.astype(np.float32)


@dataclass(frozen=True)
class Signed(_Integer):
    """Symmetric two's complement: the most negative code is never written."""

    description = "symmetric integer"

    @property
    def _largest(self) -> int:
        return (1 << (self.bits - 1)) - 1

    @property
    def _signed_type(self) -> np.dtype[Any]:
        return np.dtype(f"<i{self.code_type.itemsize}")

    def scales(self, low: Array, high: Array) -> Array:
        return self._step(largest_size(low, high), self._largest)

    def codes(self, weights: Array, low: Array, high: Array) -> Array:
        scaled = ratio(weights, self.scales(low, high).astype(self._arithmetic))
        largest = _largest_float64_up_to(self._largest)
        return self._wrapped(round_away(np.clip(scaled, -largest, largest, out=scaled)))

    @property
    def level_range(self) -> tuple[int, int]:
        return -self._largest, self._largest

    def nearest(self, scaled: Array) -> Array:
        return self._wrapped(self.nearest_levels(scaled))

    def _wrapped(self, integers: Array) -> Array:
        codes = integers.astype(self._signed_type).view(self.code_type)
        return codes & self.code_type.type((1 << self.bits) - 1) if self.bits % 8 else codes

    def levels(self, codes: Array) -> Array:
        if self.bits % 8:
            sign = self.code_type.type(1 << (self.bits - 1))
            codes = (codes ^ sign) - sign
        return codes.view(self._signed_type).astype(np.float32)


@dataclass(frozen=True)
class FullySigned(Signed):
    """Two's complement with its most negative code in use, as in ggml."""

    description = "integer"

    @property
    def device_type(self) -> str:
        return f"Signed<{self.bits}>"

    @property
    def level_range(self) -> tuple[int, int]:
        return -self._largest - 1, self._largest


@dataclass(frozen=True)
class Ternary(Signed):
    bits: int = 2
    device_type = "Ternary"
    description = "-1, 0 or +1"

    def codes(self, weights: Array, low: Array, high: Array) -> Array:
        scaled = ratio(weights, largest_size(low, high))
        return self._wrapped((scaled > 0.5).view(np.int8) - (scaled < -0.5).view(np.int8))


@dataclass(frozen=True)
class Unsigned(_Integer):
    has_offset = True
    description = "integer above the minimum"

    @property
    def _largest(self) -> int:
        return (1 << self.bits) - 1

    def scales(self, low: Array, high: Array) -> Array:
        return self._step(high.astype(self._arithmetic) - low, self._largest)

    @property
    def level_range(self) -> tuple[int, int]:
        return 0, self._largest

    def nearest(self, scaled: Array) -> Array:
        return self.nearest_levels(scaled).astype(self.code_type)

    def codes(self, weights: Array, low: Array, high: Array) -> Array:
        low = low.astype(self._arithmetic)
        scaled = ratio(weights - low, high - low)
        with np.errstate(over="ignore"):
            scaled *= self._arithmetic(self._largest)
        np.clip(scaled, 0, _largest_float64_up_to(self._largest), out=scaled)
        return round_away(scaled).astype(self.code_type)

    def levels(self, codes: Array) -> Array:
        return codes.astype(np.float32)


@dataclass(frozen=True)
class Binary(Element):
    """The code is the sign bit."""

    bits = 1
    level_bits = 1
    device_type = "Binary"
    description = "-1 or +1"

    def codes(self, weights: Array, low: Array, high: Array) -> Array:
        return (weights < 0).view(np.uint8)

    def levels(self, codes: Array) -> Array:
        return (1 - 2 * codes.view(np.int8)).astype(np.float32)
