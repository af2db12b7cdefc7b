"""A recurrent state, rounded to the levels of a dtype. Each row is one channel's states."""

import numpy as np

from dtypesweep.arrays import Array


def random_numbers(key: int, token: int, shape: tuple[int, ...]) -> Array:
    """As docs/state.md defines them."""
    word = (key + (token + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        word = (word ^ word >> shift) * factor % 2**64
    words = (np.arange(np.prod(shape), dtype=np.uint64) * 0x9E3779B9 + word % 2**32) % 2**32
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        words = (words ^ words >> shift) * factor % 2**32
    return (words // 2**8 / 2**24).reshape(shape)


def rounded(
    h: Array, levels: Array, is_scaled: bool, uniform: Array | float, shift: Array | float
) -> Array:
    """Goes to the upper level where h + shift is further than `uniform` of the way there.

    So 0.5 rounds to nearest. `levels` rise, and if none is negative, a row has an offset too.
    """
    scale, offset = np.ones((len(h), 1)), np.zeros((len(h), 1))
    if is_scaled:
        offset = h.min(1, keepdims=True) if levels[0] == 0 else offset
        scale = np.abs(h - offset).max(1, keepdims=True) / levels[-1]
    x = (h + shift - offset) / np.where(scale == 0, 1, scale)
    x = np.clip(x, max(levels[0], -levels[-1]), levels[-1])
    place = np.clip(np.searchsorted(levels, x), 1, len(levels) - 1)
    below, above = levels[place - 1], levels[place]
    values: Array = np.where(uniform * (above - below) < x - below, above, below) * scale + offset
    return values
