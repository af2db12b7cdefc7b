"""Rearranges an encoded matrix into ggml's blocks. The bits are the same, in another order."""

from collections.abc import Callable
from dataclasses import dataclass

import gguf
import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.formats.block_scalings import TwoLevel
from dtypesweep.formats.codebooks import Records
from dtypesweep.formats.codec import Encoded, codes_of, scales_of, storage_of
from dtypesweep.formats.elements import FullySigned
from dtypesweep.formats.packing import pack


def _packed(values: Array, bits: int, stride: int) -> Array:
    """Packs each row's low `bits` so that a byte holds values that lie `stride` apart."""
    low = values.astype(np.uint8, copy=False) & (1 << bits) - 1
    if stride == 1:
        return pack(low, bits).reshape(len(values), -1)
    # Up to eight bytes are shifted at once, since no field can spill into the next.
    word_bytes = min(stride, 8)
    fields = low.view(f"<u{word_bytes}").reshape(-1, 8 // bits, stride // word_bytes)
    packed: Array = fields[:, 0].copy()
    for place in range(1, 8 // bits):
        packed |= fields[:, place] << place * bits
    return packed.view(np.uint8).reshape(len(values), -1)


@dataclass(frozen=True, kw_only=True)
class _Blocks:
    """A row for each block. The methods give the fields of ggml's structs, as bytes."""

    codes: Array
    # The block's own scale, and its offset if it has one: ggml's `d` and `dmin`.
    header: Array
    # Those of each group in the block, as small integers.
    scales: Array
    offsets: Array

    def code_bits(self, lowest: int, count: int, stride: int) -> Array:
        return _packed(self.codes >> lowest, count, stride)

    def scale_bits(self, low_stride: int, high_stride: int) -> tuple[Array, Array]:
        """Gives the low four and the high two bits of signed 6-bit scales, counted from −32."""
        return _packed(self.scales, 4, low_stride), _packed(self.scales + 32 >> 4, 2, high_stride)

    def scales_and_offsets(self) -> Array:
        """Eight of each, in 6 bits. The last four's top bits ride on the first four."""
        tops = [field[:, :4] | field[:, 4:] >> 4 << 6 for field in (self.scales, self.offsets)]
        return np.hstack([*tops, self.scales[:, 4:] & 15 | self.offsets[:, 4:] << 4])


def _four_bits(block: _Blocks) -> list[Array]:
    return [block.header, block.code_bits(lowest=0, count=4, stride=16)]


def _five_bits(block: _Blocks) -> list[Array]:
    high = block.code_bits(lowest=4, count=1, stride=1)
    return [block.header, high, block.code_bits(lowest=0, count=4, stride=16)]


def _q6_k(block: _Blocks) -> list[Array]:
    low = block.code_bits(lowest=0, count=4, stride=64)
    return [low, block.code_bits(lowest=4, count=2, stride=32), block.scales, block.header]


def _q5_k(block: _Blocks) -> list[Array]:
    header, scales, low = _q4_k(block)
    return [header, scales, block.code_bits(lowest=4, count=1, stride=32), low]


def _q4_k(block: _Blocks) -> list[Array]:
    return [block.header, block.scales_and_offsets(), block.code_bits(lowest=0, count=4, stride=32)]


def _iq4_xs(block: _Blocks) -> list[Array]:
    low_scales, high_scales = block.scale_bits(low_stride=1, high_stride=1)
    return [block.header, high_scales, low_scales, block.code_bits(lowest=0, count=4, stride=16)]


def _q3_k(block: _Blocks) -> list[Array]:
    high = block.code_bits(lowest=2, count=1, stride=32)
    low = block.code_bits(lowest=0, count=2, stride=32)
    return [high, low, *block.scale_bits(low_stride=8, high_stride=4), block.header]


def _q2_k(block: _Blocks) -> list[Array]:
    codes = block.code_bits(lowest=0, count=2, stride=32)
    return [block.scales | block.offsets << 4, codes, block.header]


# Each gives a block's fields, in the order that they lie in the file.
_LAYOUTS: dict[str, Callable[[_Blocks], list[Array]]] = {
    "q8_0": lambda block: [block.header, block.codes],
    **dict.fromkeys(("q5_0", "q5_1"), _five_bits),
    **dict.fromkeys(("q4_0", "q4_1", "iq4_nl"), _four_bits),
    **{"q6_k": _q6_k, "q5_k": _q5_k, "q4_k": _q4_k, "iq4_xs": _iq4_xs, "q3_k": _q3_k},
    **{"mxfp4": _four_bits, "q2_k": _q2_k},
}


@dataclass(frozen=True)
class _CodebookBlocks:
    """A row for each block, as in `_Blocks`."""

    indices: Array
    signs: Array
    counts: Array

    def signs_and_count(self) -> Array:
        """Gives a word for each 32 weights: four sets of 7 signs, and on top of them the count."""
        shifted = self.signs.reshape(len(self.signs), -1, 4) << np.arange(0, 28, 7, dtype="u4")
        words: Array = np.bitwise_or.reduce(shifted, -1) | self.counts << 28
        return words.astype("<u4").view(np.uint8)


def _iq3_s(block: _CodebookBlocks) -> list[Array]:
    return [
        block.indices,
        _packed(block.indices >> 8, 1, 1),
        block.signs,
        _packed(block.counts, 4, 1),
    ]


def _iq2_s(block: _CodebookBlocks) -> list[Array]:
    return [
        block.indices,
        block.signs,
        _packed(block.indices >> 8, 2, 1),
        _packed(block.counts, 4, 1),
    ]


def _iq2_xs(block: _CodebookBlocks) -> list[Array]:
    codes = (block.indices | block.signs << 9).astype("<u2").view(np.uint8)
    return [codes, _packed(block.counts, 4, 1)]


def _iq2_xxs(block: _CodebookBlocks) -> list[Array]:
    halves = [part.reshape(len(part), -1, 4) for part in (block.indices, block.signs_and_count())]
    return [np.concatenate(halves, -1).reshape(len(block.indices), -1)]


# The same, after the block's float16.
_CODEBOOK_LAYOUTS: dict[str, Callable[[_CodebookBlocks], list[Array]]] = {
    "iq3_s": _iq3_s,
    "iq3_xxs": lambda block: [block.indices, block.signs_and_count()],
    **{"iq2_s": _iq2_s, "iq2_xs": _iq2_xs, "iq2_xxs": _iq2_xxs},
}
_FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
# Each dtype that a file can hold, to ggml's name for it.
GGML_NAMES = {name: name.upper() for name in (*_LAYOUTS, *_CODEBOOK_LAYOUTS)} | _FLOATS


def ggml_block(name: str) -> int:
    """Counts the weights in a block of one of ggml's types. Rows must be whole blocks."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][0]


def _level_fields(encoded: Encoded, codes: Array) -> list[Array]:
    assert encoded.scales is not None
    storage = storage_of(encoded)
    if isinstance(storage.element, FullySigned):
        codes = codes ^ 1 << storage.dtype.bits - 1  # ggml counts up from the lowest level
    scaling, words = storage.scaling, encoded.scales.reshape(len(codes), -1)
    header, scales, offsets = (
        scaling.fields(words) if isinstance(scaling, TwoLevel) else [words] * 3
    )
    blocks = _Blocks(
        codes=codes, header=header.copy().view(np.uint8), scales=scales, offsets=offsets
    )
    return _LAYOUTS[encoded.dtype](blocks)


def _codebook_fields(encoded: Encoded, codes: Array, scaling: Records) -> list[Array]:
    fields = scaling.fields(codes, scales_of(encoded, slice(None)))
    indices, signs = scaling.book.indices_and_signs(fields.codes)
    blocks = _CodebookBlocks(indices.reshape(len(codes), -1), signs, fields.counts)
    return [fields.units.copy().view(np.uint8), *_CODEBOOK_LAYOUTS[encoded.dtype](blocks)]


def ggml_bytes(encoded: Encoded) -> Array:
    """Gives [rows, bytes]."""
    scaling, rows = storage_of(encoded).scaling, encoded.shape[0]
    if encoded.dtype in _FLOATS:
        return encoded.packed.reshape(rows, -1)
    codes = codes_of(encoded, slice(0, rows)).reshape(-1, ggml_block(GGML_NAMES[encoded.dtype]))
    if isinstance(scaling, Records):
        fields = _codebook_fields(encoded, codes, scaling)
    else:
        fields = _level_fields(encoded, codes)
    return np.hstack([field.astype(np.uint8, copy=False) for field in fields]).reshape(rows, -1)
