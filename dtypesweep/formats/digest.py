"""`weights_digest`: a hash of the stored bytes that any number of threads can compute."""

import hashlib
import struct
from collections.abc import Iterable

import numpy as np

from dtypesweep.arrays import WORD_MASK, Array, hash_words
from dtypesweep.formats.codec import Encoded
from dtypesweep.parallel import BLOCK_ELEMENTS, spans, thread_map

# The hashes of a matrix's codes, scales and offsets, with 0 for a part that it lacks; and then that
# of its tensor scale, only if it has one.
MatrixHash = tuple[int, ...]


def _hash(words: Array) -> int:
    parts = spans(len(words), BLOCK_ELEMENTS)
    return sum(thread_map(lambda part: hash_words(words[part], part.start), parts))


def _hash_stream(stream: Array) -> int:
    whole, left = divmod(len(stream), 8)
    total = _hash(stream[: whole * 8].view("<u8"))
    if left:
        last = int.from_bytes(stream[whole * 8 :].tobytes(), "little")
        total += hash_words(np.array([last], np.uint64), whole)
    return total & WORD_MASK


def _hash_elements(array: Array | None) -> int:
    return 0 if array is None else _hash(array.reshape(-1).view(f"u{array.itemsize}")) & WORD_MASK


def hash_tensor_scale(scale: float | None) -> MatrixHash:
    return () if scale is None else (_hash_elements(np.array([scale], np.float32)),)


def hash_matrix(encoded: Encoded) -> MatrixHash:
    scales, offsets = map(_hash_elements, (encoded.scales, encoded.offsets))
    return _hash_stream(encoded.packed), scales, offsets, *hash_tensor_scale(encoded.tensor_scale)


def weights_digest(matrices: Iterable[MatrixHash]) -> str:
    joined = b"".join(struct.pack(f"<{len(matrix)}Q", *matrix) for matrix in matrices)
    return hashlib.sha256(joined).hexdigest()[:16]
