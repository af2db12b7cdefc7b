"""Array types, and the position-keyed hash that identifies an array's contents."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dtypesweep.errors import InputError

Array = NDArray[Any]

WORD_MASK = (1 << 64) - 1
_POSITION_STEP = 0x9E3779B97F4A7C15
_CACHED_WORDS = 1 << 15
_POSITION_KEYS = np.arange(1, _CACHED_WORDS + 1, dtype=np.uint64) * np.uint64(_POSITION_STEP)


def as_array(values: ArrayLike, name: str) -> Array:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array: {str(error)[:200]}") from error


def mix(words: Array) -> Array:
    """Applies SplitMix64's finaliser in place. kernels/common/hash.h has the same function."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def hash_words(words: Array, first: int = 0) -> int:
    """Gives the sum of mix(word + (position + 1) × step) modulo 2⁶⁴, so that parts can be added."""
    total = 0
    for start in range(0, len(words), _CACHED_WORDS):
        keyed = words[start : start + _CACHED_WORDS].astype(np.uint64)
        keyed += _POSITION_KEYS[: len(keyed)]
        keyed += np.uint64((first + start) * _POSITION_STEP & WORD_MASK)
        total += int(mix(keyed).sum())
    return total & WORD_MASK


def position_signs(count: int, vectors: int, first_bit: int = 0) -> Array:
    """Gives fixed ±1 vectors, as columns: bits of the hash of a zero word at each position."""
    hashes = mix(np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_POSITION_STEP))
    bits = np.arange(first_bit, first_bit + vectors, dtype=np.uint64)
    return 1.0 - 2.0 * (hashes[:, None] >> bits & np.uint64(1))


def uniform_numbers(key: int, position: int, places: Array) -> Array:
    """Gives a number from 0 to 1 for each uint32 place, as kernels/common/hash.h does."""
    start = hash_words(np.array([key], np.uint64), position) & 0xFFFFFFFF
    words = places * np.uint32(_POSITION_STEP >> 32) + np.uint32(start)
    # MurmurHash3's finaliser, less its last step, which leaves the top bits as they are.
    words ^= words >> 16
    words *= np.uint32(0x85EBCA6B)
    words ^= words >> 13
    words *= np.uint32(0xC2B2AE35)
    numbers: Array = (words >> 8).view(np.int32).astype(np.float32) * np.float32(2.0**-24)
    return numbers
