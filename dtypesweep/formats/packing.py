"""Codes to and from a little-endian bit stream with no padding."""

from typing import Any

import numpy as np

from dtypesweep.arrays import Array

_CODES_PER_WORD = 8


def _merges(bits: int) -> list[tuple[np.uint64, np.uint64, np.uint64]]:
    """Gives three steps that join neighbouring fields, as masks of both and the gap between."""
    steps = []
    for joined in (1, 2, 4):
        lower = sum(((1 << bits * joined) - 1) << start for start in range(0, 64, 16 * joined))
        gap = (8 - bits) * joined
        steps.append((np.uint64(lower), np.uint64(lower << bits * joined), np.uint64(gap)))
    return steps


def pack(codes: Array, bits: int) -> Array:
    flat = np.ascontiguousarray(codes).reshape(-1)
    if bits % 8 == 0:
        return flat.view(np.uint8)
    if bits > 8:
        each_bit = np.unpackbits(flat.view(np.uint8), bitorder="little").reshape(-1, 16)
        return np.packbits(each_bit[:, :bits], bitorder="little")
    words = np.append(flat, np.zeros(-len(flat) % _CODES_PER_WORD, np.uint8)).view("<u8")
    # In place, since fresh memory costs more than the arithmetic.
    moved = np.empty_like(words)
    for lower, upper, gap in _merges(bits):
        np.right_shift(words, gap, moved)
        moved &= upper
        words &= lower
        words |= moved
    stream = np.ndarray(len(words), f"V{bits}", words.data, strides=(8,)).copy()
    return stream.view(np.uint8)[: -(-len(flat) * bits // 8)]


def unpack(stream: Array, bits: int, count: int, code_type: np.dtype[Any]) -> Array:
    if bits % 8 == 0:
        return stream[: count * bits // 8].view(code_type)
    word_count = -(-count // _CODES_PER_WORD)
    # Overlapping 8-byte reads; the masks drop what belongs to the next word.
    source = np.zeros(word_count * bits + 8, np.uint8)
    used = -(-count * bits // 8)
    source[:used] = stream[:used]
    if bits > 8:
        codes = np.empty((word_count, _CODES_PER_WORD), "<u2")
        for place in range(_CODES_PER_WORD):
            byte, shift = divmod(place * bits, 8)
            codes[:, place] = np.ndarray(word_count, "<u4", source.data, byte, (bits,)) >> shift
        return (codes.ravel()[:count] & (1 << bits) - 1).view(code_type)
    words: Array = np.ndarray(word_count, "<u8", source.data, strides=(bits,)).copy()
    moved = np.empty_like(words)
    for lower, upper, gap in reversed(_merges(bits)):
        np.bitwise_and(words, upper, moved)
        moved <<= gap
        words &= lower
        words |= moved
    return words.view(np.uint8)[:count]
