"""Rearranges an encoded matrix into ggml's blocks. The bits are the same, in another order."""

from collections.abc import Callable

import gguf
import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.formats.block_scalings import TwoLevel
from dtypesweep.formats.codec import Encoded, codes_of, storage_of
from dtypesweep.formats.elements import FullySigned
from dtypesweep.parallel import row_blocks, thread_map


def _woven(values: Array, bits: int, stride: int) -> Array:
    """Packs each row's low `bits` so that a byte holds values that lie `stride` apart."""
    fields = (values.astype(np.uint8) & (1 << bits) - 1).reshape(len(values), -1, 8 // bits, stride)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    woven: Array = np.bitwise_or.reduce(fields << shifts, axis=2).reshape(len(values), -1)
    return woven


def _twelve_bytes(scales: Array, offsets: Array) -> Array:
    """Holds eight 6-bit scales and offsets. The last four's top bits ride on the first four."""
    tops = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, offsets)]
    return np.hstack([*tops, scales[:, 4:] & 15 | offsets[:, 4:] << 4])


# From a block's codes `q`, its float16 values `d`, and its groups' scales `s` and offsets `m`.
Layout = Callable[[Array, Array, Array, Array], list[Array]]
_LAYOUTS: dict[str, Layout] = {
    "q8_0": lambda q, d, s, m: [d, q],
    **dict.fromkeys(
        ("q5_0", "q5_1"), lambda q, d, s, m: [d, _woven(q >> 4, 1, 1), _woven(q, 4, 16)]
    ),
    **dict.fromkeys(("q4_0", "q4_1", "iq4_nl"), lambda q, d, s, m: [d, _woven(q, 4, 16)]),
    "q6_k": lambda q, d, s, m: [_woven(q, 4, 64), _woven(q >> 4, 2, 32), s, d],
    "q5_k": lambda q, d, s, m: [d, _twelve_bytes(s, m), _woven(q >> 4, 1, 32), _woven(q, 4, 32)],
    "q4_k": lambda q, d, s, m: [d, _twelve_bytes(s, m), _woven(q, 4, 32)],
    "iq4_xs": lambda q, d, s, m: [d, _woven(s + 32 >> 4, 2, 1), _woven(s, 4, 1), _woven(q, 4, 16)],
    "q3_k": lambda q, d, s, m: [
        *(_woven(q >> 2, 1, 32), _woven(q, 2, 32)),
        *(_woven(s, 4, 8), _woven(s + 32 >> 4, 2, 4), d),
    ],
    "mxfp4": lambda q, d, s, m: [d, _woven(q, 4, 16)],
    "q2_k": lambda q, d, s, m: [s | m << 4, _woven(q, 2, 32), d],
}
_FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
# Each dtype that a file can hold, to ggml's name for it.
GGML_NAMES = {name: name.upper() for name in _LAYOUTS} | _FLOATS


def ggml_block(name: str) -> int:
    """Counts the weights in a block of one of ggml's types. Rows must be whole blocks."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][0]


def ggml_bytes(encoded: Encoded) -> Array:
    """Gives [rows, bytes]."""
    storage, (rows, columns) = storage_of(encoded), encoded.shape
    if encoded.dtype in _FLOATS:
        return encoded.packed.reshape(rows, -1)
    scaling = storage.scaling

    def rearranged(block: slice) -> Array:
        assert encoded.scales is not None
        codes = codes_of(encoded, block).reshape(-1, ggml_block(GGML_NAMES[encoded.dtype]))
        if isinstance(storage.element, FullySigned):
            codes = codes ^ 1 << storage.dtype.bits - 1  # ggml counts up from the lowest level
        words = encoded.scales[block].reshape(len(codes), -1)
        halves, scales, offsets = (
            scaling.fields(words) if isinstance(scaling, TwoLevel) else [words] * 3
        )
        parts = _LAYOUTS[encoded.dtype](codes, halves.copy().view(np.uint8), scales, offsets)
        return np.hstack([part.astype(np.uint8) for part in parts]).reshape(
            block.stop - block.start, -1
        )

    return np.vstack(thread_map(rearranged, row_blocks(rows, columns)))
