"""Rounds a recurrent state to a dtype and back, as the rounded_scan kernel does."""

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.formats.elements import NARROW_BITS, Element, ratio
from dtypesweep.formats.registry import DType
from dtypesweep.formats.scalings import BY_RANGE


def can_hold_state(dtype: DType) -> bool:
    """A channel's states share one float32 scale, which rules out formats with blocks."""
    return dtype.scaling == BY_RANGE and dtype.element.block is None


def has_neighbours(element: Element) -> bool:
    """A wider element is as fine as float32, and leaves stochastic rounding nothing to choose."""
    return element.bits <= NARROW_BITS


def value_limit(element: Element) -> float:
    return min(element.limit, float(np.finfo(np.float32).max))


def level_limits(element: Element) -> tuple[float, float]:
    limit = value_limit(element)
    return element.extreme_levels if element.scale_bytes else (-limit, limit)


def round_state(element: Element, state: Array, uniform: Array | None) -> Array:
    """Each column is a channel. With random numbers from 0 to 1, the rounding is stochastic."""
    low, high, limit = state.min(0), state.max(0), value_limit(element)
    if not -limit <= low.min() <= high.max() <= limit:
        state, low, high = (np.clip(values, -limit, limit) for values in (state, low, high))
    scale = element.scales(low, high) if element.scale_bytes else None
    if uniform is None:
        levels = element.levels(element.codes(state, low, high))
    else:
        scaled = state - low if element.has_offset else state
        if scale is not None:
            scaled = np.clip(ratio(scaled, scale), *level_limits(element))
        levels, above = element.neighbours(scaled)
        np.copyto(levels, above, where=uniform * (above - levels) < scaled - levels)
    if scale is not None:
        levels *= scale
    return levels + low if element.has_offset else levels
