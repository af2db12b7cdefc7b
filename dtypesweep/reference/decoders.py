"""Stored bytes to weights, as docs/formats.md defines them. Nothing here comes from `formats`.

A format is known by its name alone, so that a mistake in the registry cannot reach both sides.
"""

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array

Affine = tuple[Array | None, Array | None]

_SAME_AS = {"int": "int64", "uint": "uint64", "uintptr": "uint64", "ternary": "int2"}
_SAME_AS |= {"mxfp8": "float8_e4m3fn", "mxfp6": "float6_e3m2fn", "mxfp4": "float4_e2m1fn"}
_SAME_AS |= {"nvfp4": "float4_e2m1fn", "iq4_nl": "iq4", "iq4_xs": "iq4", "q8_0": "int8"}
_SAME_AS |= {"q6_k": "int6", "q5_0": "int5", "q4_0": "int4", "q3_k": "int3"}
_SAME_AS |= {"q5_k": "uint5", "q5_1": "uint5", "q4_k": "uint4", "q4_1": "uint4", "q2_k": "uint2"}
# How many float16 values 32 weights have: a scale, and perhaps an offset.
_HALVES = {"q8_0": 1, "q5_0": 1, "q4_0": 1, "iq4_nl": 1, "q5_1": 2, "q4_1": 2}
# For 256 weights: the groups, and the bits of each one's scale and of its offset.
_TWO_LEVELS = {"q6_k": (16, 8, 0), "q3_k": (16, 6, 0), "iq4_xs": (8, 6, 0)}
_TWO_LEVELS |= {"q5_k": (8, 6, 6), "q4_k": (8, 6, 6), "q2_k": (16, 4, 4)}
# For eight weights, the bits of each index and of the signs; the weights that share a multiplier;
# and what a block's float16 is divided by.
_CODEBOOKS: dict[str, tuple[tuple[int, ...], int, int, int]]
_CODEBOOKS = {"iq3_s": ((9, 9), 8, 32, 1), "iq3_xxs": ((8, 8), 7, 32, 4)}
_CODEBOOKS |= {"iq2_s": ((10,), 8, 16, 8), "iq2_xs": ((9,), 7, 16, 8), "iq2_xxs": ((8,), 7, 32, 8)}
# fmt: off
_TABLES: dict[str, list[float]] = {
    "binary": [1.0, -1.0],
    "iq4": [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
    # Appendix E of QLoRA (arXiv 2305.14314).
    "nf4": [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
}
# fmt: on
_NUMPY_FLOAT = re.compile(r"float(16|32|64)|complex(64|128)")
_ML_DTYPES_FLOAT = re.compile(r"bfloat16|float\d_e\dm\d\w*")
_INTEGER = re.compile(r"(u?)int(\d+)")


@dataclass(frozen=True)
class StoredBytes:
    """A matrix in the layout of docs/formats.md. `names` are its dtype's name and aliases."""

    names: Sequence[str]
    scale: str | None
    shape: tuple[int, int]
    packed: Array
    scales: Array | None
    offsets: Array | None
    tensor_scale: float | None


def _codes(packed: Array, bits: int, count: int) -> Array:
    """Reads unsigned integers of `bits` bits each, starting from the first byte's lowest bit."""
    if bits in (8, 16, 32, 64):
        return packed.view(f"<u{bits // 8}")
    stream = np.unpackbits(packed, count=count * bits, bitorder="little")
    codes = np.zeros(count, np.min_scalar_type(2**bits - 1))
    for place in range(bits):
        codes += stream[place::bits] * codes.dtype.type(2**place)
    return codes


def _levels(name: str, packed: Array, count: int) -> Array | None:
    """Gives what the codes stand for before they are scaled, or None for an unknown name."""
    if name in _TABLES:
        table = np.array(_TABLES[name], np.float32)
        return table.take(_codes(packed, (len(table) - 1).bit_length(), count))
    if _NUMPY_FLOAT.fullmatch(name):
        return packed.view(name).real
    if _ML_DTYPES_FLOAT.fullmatch(name):
        library = importlib.import_module("ml_dtypes")  # only now, as some releases import slowly
        element = getattr(library, name)
        codes: Array = _codes(packed, library.finfo(element).bits, count).view(element)
        return codes
    if integer := _INTEGER.fullmatch(name):
        unsigned, bits = integer[1], int(integer[2])
        codes = _codes(packed, bits, count)
        # Two's complement: the top bit goes to the top of the word, and is shifted back.
        spare = 8 * codes.itemsize - bits
        return codes if unsigned else (codes << spare).view(f"<i{codes.itemsize}") >> spare
    return None


def _for_each_column(per_group: Array, stored: StoredBytes) -> Array:
    if stored.scale in ("tensor", "channel"):
        return per_group
    group = int(str(stored.scale).removeprefix("group:"))
    return per_group[:, np.arange(stored.shape[1]) // group]


def _two_levels(words: Array, groups: int, scale_bits: int, offset_bits: int) -> Affine:
    halves, entry_bits = 2 if offset_bits else 1, scale_bits + offset_bits
    blocks = words.reshape(-1, halves + groups * entry_bits // 16)
    units = blocks[:, :halves].copy().view(np.float16).astype(np.float32)
    stream = blocks[:, halves:].copy().view(np.uint8).reshape(-1)
    entries = _codes(stream, entry_bits, len(blocks) * groups).astype(int).reshape(-1, groups)
    offset_counts, counts = np.divmod(entries, 2**scale_bits)
    if not offset_bits:
        counts = np.where(counts < 2 ** (scale_bits - 1), counts, counts - 2**scale_bits)
    scales = (units[:, :1] * counts.astype(np.float32)).reshape(len(words), -1)
    offsets = -(units[:, -1:] * offset_counts.astype(np.float32)).reshape(len(words), -1)
    return scales, offsets if offset_bits else None


def _affine(stored: StoredBytes) -> Affine:
    """Gives each group's scale and offset."""
    name, words = stored.names[0], stored.scales
    if words is None:
        return None, None
    if name in _TWO_LEVELS:
        return _two_levels(words, *_TWO_LEVELS[name])
    if name in _HALVES:
        values = words.view(np.float16).astype(np.float32).reshape(len(words), -1, _HALVES[name])
        return values[..., 0], values[..., 1] if _HALVES[name] == 2 else None
    if stored.tensor_scale is not None:
        e4m3 = importlib.import_module("ml_dtypes").float8_e4m3fn
        return words.view(e4m3).astype(np.float32) * np.float32(stored.tensor_scale), None
    if words.dtype == np.uint8:  # OCP's E8M0
        return (2.0 ** (words.astype(np.float64) - 127)).astype(np.float32), None
    return words, stored.offsets


def _named_levels(names: Sequence[str], packed: Array, count: int) -> Array:
    for name in names:
        if (levels := _levels(_SAME_AS.get(name, name), packed, count)) is not None:
            return levels
    raise NotImplementedError(f"reference/decoders.py has no decoder for {names[0]}")


def all_levels(names: Sequence[str], bits: int) -> Array:
    """Gives every finite level of a dtype of up to 16 bits, rising."""
    stream = np.arange(2**bits)[:, None] >> np.arange(bits) & 1
    levels = _named_levels(names, np.packbits(stream, bitorder="little"), 2**bits)
    with np.errstate(invalid="ignore"):
        levels = levels.astype(np.float64)
    return np.unique(levels[np.isfinite(levels)])


def _number(bits: Array) -> Array:
    number: Array = bits @ 2 ** np.arange(bits.shape[-1], dtype=np.int32)
    return number


def codebook(name: str) -> Array:
    """Gives the sizes of each entry, which are ggml's."""
    kind = getattr(importlib.import_module("gguf.quants"), name.upper())
    kind.init_grid()
    sizes: Array = np.squeeze(kind.grid)
    return sizes


def _signed_sizes(name: str, code_bits: Array) -> Array:
    """The last axis has a code's bits, and then its eight weights."""
    widths = _CODEBOOKS[name][0]
    *indices, signs = np.split(code_bits, np.cumsum(widths), -1)
    sizes = np.concatenate([codebook(name)[_number(index)] for index in indices], -1)
    if signs.shape[-1] == 7:
        signs = np.concatenate([signs, signs.sum(-1, np.uint8, keepdims=True) % 2], -1)
    return np.where(signs, -sizes, sizes)


def signed_sizes(name: str, codes: Array) -> Array:
    widths, sign_bits, _, _ = _CODEBOOKS[name]
    return _signed_sizes(name, codes[..., None] >> np.arange(sum(widths) + sign_bits) & 1)


def _by_codebook(name: str, stored: StoredBytes) -> Array:
    assert stored.scales is not None
    widths, sign_bits, group, divisor = _CODEBOOKS[name]
    count = stored.shape[0] * stored.shape[1] // 32
    blocks = stored.scales.reshape(count // 8, -1)
    parts = stored.packed, blocks[:, 1:].copy().view(np.uint8)
    records = np.hstack([np.unpackbits(p, bitorder="little").reshape(count, -1) for p in parts])
    code_bits, count_bits = np.hsplit(records, [4 * (sum(widths) + sign_bits)])
    sizes = _signed_sizes(name, code_bits.reshape(count, 4, -1)).reshape(len(blocks), -1, group)
    multipliers = 2 * _number(count_bits.reshape(len(blocks), -1, 4)).astype(np.float32) + 1
    scales = blocks[:, :1].copy().view(np.float16).astype(np.float32) / divisor * multipliers
    weights: Array = sizes * scales[..., None]
    return weights.reshape(stored.shape)


def decode(stored: StoredBytes) -> Array:
    """level × scale + offset. The formats define each step in float32, so this is exact."""
    if stored.names[0] in _CODEBOOKS:
        return _by_codebook(stored.names[0], stored)
    rows, columns = stored.shape
    levels = _named_levels(stored.names, stored.packed, rows * columns)
    with np.errstate(over="ignore", invalid="ignore"):
        weights = levels.astype(np.float32).reshape(rows, columns)
        scales, offsets = _affine(stored)
        if scales is not None:
            weights *= _for_each_column(scales, stored)
        if offsets is not None:
            weights += _for_each_column(offsets, stored)
    return weights
