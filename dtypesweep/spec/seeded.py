"""Random numbers that are the same on every machine, and can be read from any position.

They come from Philox's raw output by exact arithmetic; NumPy's distributions may change.
"""

import hashlib
import math

import numpy as np

from dtypesweep.arrays import Array

_WORDS_PER_COUNTER = 4


def words(seed: int, stream: str, start: int, stop: int) -> Array:
    key = int.from_bytes(hashlib.sha256(f"{seed} {stream}".encode()).digest()[:16], "little")
    counter, skipped = divmod(start, _WORDS_PER_COUNTER)
    raw: Array = np.random.Philox(counter=counter, key=key).random_raw(skipped + stop - start)
    return raw[skipped:]


def uniform(seed: int, stream: str, start: int, stop: int, bound: float) -> Array:
    """The numbers lie within ±bound."""
    halves = words(seed, stream, start // 2, (stop + 1) // 2).view("<i4")
    values = halves[start % 2 :][: stop - start].astype(np.float32)
    values *= np.float32(bound / 2**31)
    return values


def normal(seed: int, stream: str, start: int, stop: int, deviation: float) -> Array:
    """Each is a sum of four uniform numbers, which is close to normal and needs no logarithm."""
    parts = words(seed, stream, start, stop).view("<i2").astype(np.float32)
    values: Array = parts[0::4] + parts[1::4] + parts[2::4] + parts[3::4] + np.float32(2)
    values *= np.float32(deviation * math.sqrt(3) / 2**16)
    return values


def tokens(seed: int, windows: int, length: int, vocabulary: int) -> Array:
    drawn = words(seed, "tokens", 0, windows * length) % np.uint64(vocabulary)
    return drawn.astype(np.int32).reshape(windows, length)
