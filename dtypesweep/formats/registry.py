"""Every dtype, one row each."""

from collections.abc import Iterable
from dataclasses import dataclass

from dtypesweep.errors import InputError, suggest
from dtypesweep.formats.block_scalings import Fp8Scale, HalfScale, TwoLevel
from dtypesweep.formats.codebooks import Codebook, Records
from dtypesweep.formats.elements import (
    Bfloat16,
    Binary,
    Element,
    FullySigned,
    Microscaled,
    Minifloat,
    NonLinear4,
    NormalFloat4,
    Plain,
    Signed,
    Ternary,
    Unsigned,
)
from dtypesweep.formats.scalings import BY_RANGE, Scaling


@dataclass(frozen=True)
class DType:
    name: str
    element: Element
    aliases: tuple[str, ...] = ()
    scaling: Scaling = BY_RANGE
    # The dtype that is used instead for rows that the scaling's blocks don't divide.
    fallback: str = "float16"

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def extended(self) -> bool:
        """Says whether it is outside the 34."""
        return self not in STANDARD


STANDARD = (
    DType("float64", Plain("float64"), ("fp64", "f64", "double")),
    DType("float32", Plain("float32"), ("fp32", "f32", "float")),
    DType("float16", Plain("float16"), ("fp16", "f16", "half")),
    DType("bfloat16", Bfloat16(), ("bf16",)),
    DType("fp8e4m3", Minifloat(4, 3, 7, "NAN_AT_TOP"), ("float8_e4m3fn", "e4m3")),
    DType("fp8e5m2", Minifloat(5, 2, 15, "IEEE"), ("float8_e5m2", "e5m2")),
    DType("int64", Signed(64), ("i64",)),
    DType("int32", Signed(32), ("i32",)),
    DType("int16", Signed(16), ("i16",)),
    DType("int8", Signed(8), ("i8",)),
    DType("uint64", Unsigned(64), ("u64",)),
    DType("uint32", Unsigned(32), ("u32",)),
    DType("uint16", Unsigned(16), ("u16",)),
    DType("uint8", Unsigned(8), ("u8",)),
    DType("int4", Signed(4), ("i4",)),
    DType("uint4", Unsigned(4), ("u4",)),
    DType("fp4", Minifloat(2, 1, 1), ("float4_e2m1fn", "fp4e2m1")),
    DType("int2", Signed(2), ("i2",)),
    DType("uint2", Unsigned(2), ("u2",)),
    DType("ternary", Ternary()),
    DType("binary", Binary()),
    DType("int", Signed(64)),
    DType("uint", Unsigned(64)),
    DType("uintptr", Unsigned(64)),
    DType("complex64", Plain("complex64"), ("c64",)),
    DType("complex128", Plain("complex128"), ("c128",)),
    DType("nf4", NormalFloat4()),
    DType("fp6", Minifloat(3, 2, 3), ("float6_e3m2fn", "fp6e3m2")),
    DType("int6", Signed(6), ("i6",)),
    DType("uint6", Unsigned(6), ("u6",)),
    DType("int5", Signed(5), ("i5",)),
    DType("uint5", Unsigned(5), ("u5",)),
    DType("int3", Signed(3), ("i3",)),
    DType("uint3", Unsigned(3), ("u3",)),
)

EXTENDED = (
    DType("fp8e4m3fnuz", Minifloat(4, 3, 8, "NAN_FOR_NEGATIVE_ZERO"), ("float8_e4m3fnuz",)),
    DType("fp8e5m2fnuz", Minifloat(5, 2, 16, "NAN_FOR_NEGATIVE_ZERO"), ("float8_e5m2fnuz",)),
    DType("fp6e2m3", Minifloat(2, 3, 1), ("float6_e2m3fn",)),
    DType("mxfp8", Microscaled(4, 3, 7, "NAN_AT_TOP")),
    DType("mxfp6", Microscaled(3, 2, 3)),
    DType("mxfp4", Microscaled(2, 1, 1)),
)

# ggml's block formats, with the fallbacks that llama-quantize has.
GGUF = (
    DType("q8_0", Signed(8), (), HalfScale()),
    DType("q6_k", FullySigned(6), (), TwoLevel(16, 8), "q8_0"),
    DType("q5_k", Unsigned(5), (), TwoLevel(32, 6, 6), "q5_1"),
    DType("q5_1", Unsigned(5), (), HalfScale(offset=True)),
    DType("q5_0", FullySigned(5), (), HalfScale()),
    DType("q4_k", Unsigned(4), (), TwoLevel(32, 6, 6), "q5_0"),
    DType("q4_1", Unsigned(4), (), HalfScale(offset=True)),
    DType("q4_0", FullySigned(4), (), HalfScale()),
    DType("iq4_nl", NonLinear4(), (), HalfScale()),
    DType("iq4_xs", NonLinear4(), (), TwoLevel(32, 6), "iq4_nl"),
    DType("q3_k", FullySigned(3), (), TwoLevel(16, 6), "iq4_nl"),
    DType("q2_k", Unsigned(2), (), TwoLevel(16, 4, 4), "iq4_nl"),
)

# Each has ggml's name; its entries, their width and the signs of eight weights; the weights that
# share a multiplier, and its step; and the divisors of the first guess at a scale.
_CODEBOOKS = (
    Codebook("IQ3_S", 512, 4, 8, 32, 1, (31, 18.5)),
    Codebook("IQ3_XXS", 256, 4, 7, 32, 1 / 4, (125, 78)),
    Codebook("IQ2_S", 1024, 8, 8, 16, 1 / 8, (100, 60)),
    Codebook("IQ2_XS", 512, 8, 7, 16, 1 / 8, (100, 60)),
    Codebook("IQ2_XXS", 256, 8, 7, 32, 1 / 8, (68, 74)),
)
IQ = tuple(DType(b.ggml_name.lower(), b, (), Records(b), "iq4_nl") for b in _CODEBOOKS)

# `all` and `extended` never change, so a new dtype goes here, and is chosen by its name.
BY_NAME_ONLY: tuple[DType, ...] = (DType("nvfp4", Minifloat(2, 1, 1), (), Fp8Scale()),)

DTYPES = STANDARD + EXTENDED + GGUF + IQ + BY_NAME_ONLY
SETS = {"all": STANDARD, "extended": EXTENDED, "gguf": GGUF, "iq": IQ}
_BY_NAME = {name: dtype for dtype in DTYPES for name in (dtype.name, *dtype.aliases)}


def find_dtype(name: str) -> DType:
    if not isinstance(name, str):
        raise InputError(f"a dtype is given by its name, such as 'float16', not as {name!r}")
    key = name.strip().lower()
    if key in ("fp8", "float8"):
        raise InputError(f"{key} is two dtypes: name fp8e4m3 or fp8e5m2")
    if key not in _BY_NAME:
        raise InputError(
            f"unknown dtype {name.strip()!r}{suggest(key, _BY_NAME)}; `dtypesweep list` shows them"
        )
    return _BY_NAME[key]


def set_of(name: str) -> str | None:
    """Names the set that a dtype is in, if any."""
    return next((key for key, members in SETS.items() if _BY_NAME.get(name) in members), None)


def select_dtypes(names: str | Iterable[str]) -> list[DType]:
    """Takes names, aliases and sets, with commas or not. Gives each dtype once, in order."""
    chosen: list[DType] = []
    for entry in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        if not isinstance(entry, str):
            find_dtype(entry)
        for name in entry.split(","):
            chosen += SETS.get(name.strip().lower()) or [find_dtype(name)]
    if not chosen:
        raise InputError("no dtype was named")
    return list(dict.fromkeys(chosen))
