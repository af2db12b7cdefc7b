"""Checks that depend on a dtype: decode, encode, embed and linear."""

import warnings
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from dtypesweep.arrays import Array
from dtypesweep.backends.operators import Matrix
from dtypesweep.backends.shapes import EmbedShape, EncodeShape, LinearShape, Shape
from dtypesweep.errors import DtypesweepWarning
from dtypesweep.formats.codec import ArraySource, Encoded, Encoder
from dtypesweep.formats.digest import hash_matrix
from dtypesweep.formats.elements import NARROW_BITS, Element
from dtypesweep.formats.packing import pack
from dtypesweep.formats.registry import DType
from dtypesweep.formats.scalings import BY_RANGE, Scales
from dtypesweep.formats.storage import Storage
from dtypesweep.reference import operators as reference
from dtypesweep.verify.case import (
    PAST_A_GRID_SIDE,
    Arrays,
    Case,
    GuardedMemory,
    Op,
    Output,
    Skipped,
    normal,
)
from dtypesweep.verify.expected import reference_decode

# Groups of 48 end in the middle of what one thread decodes, and leave a short last group.
_ODD_GROUP = "group:48"
# (kernels, scale, tokens, rows, columns). Between them, every variant of every linear kernel goes
# round its loop over columns, past several groups, and is split across blocks if it can be.
_LINEAR_SHAPES = (
    ("portable", "group:128", 8, 523, 2100),
    ("portable", _ODD_GROUP, 7, 300, 2100),
    ("portable", _ODD_GROUP, 3, 37, 2300),
    ("portable", "tensor", 2, 33, 31),
    ("portable", "group:128", 131, 129, 161),
    ("portable", _ODD_GROUP, 9, 63, 1100),
    ("matrix", "group:128", 17, 263, 1100),
    ("matrix", "group:128", 65, 257, 161),
    ("matrix", "group:128", 33, 31, 1000),
    ("matrix", "group:32", 5, 65, 1000),
    ("matrix", _ODD_GROUP, 33, 31, 1000),
)
# (scale, tokens, rows, columns, style) for linear_single, which takes large matrices of few bits.
_SINGLE_SHAPES = ("group:128", 2, 1063, 4700, "range"), (_ODD_GROUP, 1, 1029, 300, "residual")
# Rows as long as real models have, along which rounding errors of one sign would add up.
_LONG_COLUMNS = 32768, 16384
# (kernels, tokens) that reach each linear kernel.
_LONG_PRODUCTS = ("matrix", 17), ("portable", 1), ("portable", 9), ("matrix", 33)


def dtype_case(
    op: str, dtype: DType, scale: str, kernels: str | None = None, **sizes: int | str
) -> Case:
    if isinstance(columns := sizes.get("columns"), int):
        # Rows grow to whole blocks, or the dtype would fall back and go unchecked.
        sizes["columns"] = columns + -columns % dtype.scaling.block
    return Case(op, sizes, dtype.name, Storage.of(dtype, scale).scale, kernels)


def cases(dtype: DType, first: bool) -> Iterator[Case]:
    """`first` adds the cases that would show nothing new for a second dtype."""
    codes = "all" if dtype.bits <= NARROW_BITS else "edges"
    yield dtype_case("decode", dtype, _ODD_GROUP, codes=codes)
    takes_any_scale = Storage.of(dtype, "channel").scale == "channel"
    for scale in ("tensor", "channel", _ODD_GROUP) if takes_any_scale else ("tensor",):
        yield dtype_case("encode", dtype, scale, rows=67, columns=301)
    for tokens in (33, PAST_A_GRID_SIDE)[: 1 + (first and dtype.scaling.block == 1)]:
        yield dtype_case("embed", dtype, _ODD_GROUP, tokens=tokens, rows=65, columns=37)
    for kernels, scale, tokens, rows, columns in _LINEAR_SHAPES:
        for style in "residual", "range":
            sizes = {"tokens": tokens, "rows": rows, "columns": columns, style: True}
            yield dtype_case("linear", dtype, scale, kernels, **sizes)
    for scale, tokens, rows, columns, style in _SINGLE_SHAPES if dtype.bits <= 4 else ():
        sizes = {"tokens": tokens, "rows": rows, "columns": columns, style: True}
        yield dtype_case("linear", dtype, scale, "matrix", **sizes)
    for kernels in "portable", "matrix":
        yield dtype_case(
            "linear", dtype, "channel", kernels, tokens=64, rows=48, columns=32, relu=True
        )
        shapes = [(tokens, 33, 63) for tokens in (*range(1, 10), 31, 32, 33)]
        # Several blocks of rows, in a whole band of tokens and a narrower one.
        shapes += [(2177, 257, 5)]
        # With rows of whole blocks, these two would be too large.
        shapes += [(9, PAST_A_GRID_SIDE, 3), (PAST_A_GRID_SIDE, 3, 5)] * (dtype.scaling.block == 1)
        for tokens, rows, columns in shapes if first else ():
            yield dtype_case(
                "linear", dtype, "channel", kernels, tokens=tokens, rows=rows, columns=columns
            )


def long_row_cases(dtype: DType, first: bool) -> Iterator[Case]:
    for columns in _LONG_COLUMNS[: None if first else 1]:
        for kernels, tokens in _LONG_PRODUCTS[: None if first else 2]:
            sizes = {"tokens": tokens, "rows": 16, "columns": columns}
            yield dtype_case("linear", dtype, "group:128", kernels, **sizes)


def _weights(random: Generator, rows: int, columns: int) -> Array:
    """Sizes vary along rows and columns, so that a neighbour's scale is plainly the wrong one."""
    sizes = random.uniform(0.2, 1, (rows, columns // 16 + 1)).repeat(16, axis=1)[:, :columns]
    weights: Array = (normal(random, rows, columns) + 0.3) * sizes.astype(np.float32)
    weights[rows // 2] = 0
    return weights


def _stored(encoded: Encoded) -> Arrays:
    parts = {"packed": encoded.packed, "scales": encoded.scales, "offsets": encoded.offsets}
    if encoded.tensor_scale is not None:
        parts["tensor_scale"] = np.array(encoded.tensor_scale, np.float32)
    return {"shape": np.array(encoded.shape)} | {k: v for k, v in parts.items() if v is not None}


def encoded_of(case: Case, arrays: Arrays) -> Encoded:
    shape = tuple(arrays["shape"].tolist())
    tensor_scale = arrays["tensor_scale"].item() if "tensor_scale" in arrays else None
    parts = arrays["packed"], arrays.get("scales"), arrays.get("offsets")
    encoded = Encoded(case.storage, shape, *parts, tensor_scale)
    if encoded.nbytes != case.storage.nbytes(*shape):
        raise ValueError("the weights do not have the size that their shape implies")
    return encoded


def _edge_codes(element: Element, random: Generator) -> Array:
    if element.scale_bytes:
        near_powers = [(1 << bit) + step for bit in range(element.bits + 1) for step in (-1, 0, 1)]
        edges = np.array([code % (1 << element.bits) for code in near_powers], element.code_type)
        return np.concatenate([edges, ~edges, np.frombuffer(random.bytes(4096), element.code_type)])
    info = np.finfo(np.float32)
    edges = np.array([0, info.smallest_subnormal, info.tiny, 1, 1 + info.eps, info.max, np.inf])
    values = np.concatenate([edges, -edges, [np.nan], random.standard_normal(500)])
    return element.codes(values, values, values)


def _random_blocks(storage: Storage, random: Generator) -> Encoded:
    """Any bits make a block, so long as its float16 or e4m3 values are finite."""
    shape, scaling, element = (67, 768), storage.scaling, storage.element
    codes = random.integers(0, 1 << element.bits, shape, np.uint8)
    word_type, tensor_scale = (
        scaling.word_type(element),
        0.375 if scaling.has_tensor_scale else None,
    )
    words = np.zeros(storage.scale_shape(*shape), word_type)
    for row in words:
        finite = False
        while not finite:
            row[:] = np.frombuffer(random.bytes(row.nbytes), word_type)
            with np.errstate(invalid="ignore"):
                parts = scaling.affine(element, Scales(row[None], None, tensor_scale))
            finite = all(part is None or np.isfinite(part).all() for part in parts)
    return Encoded(storage, shape, pack(codes, element.bits), words, None, tensor_scale)


def make_decode(case: Case, random: Generator) -> Arrays:
    storage, element = case.storage, case.storage.element
    if element.bits <= NARROW_BITS:
        codes = np.arange(1 << element.bits).astype(element.code_type)
    else:
        codes = _edge_codes(element, random)
    if storage.scaling != BY_RANGE:
        return _stored(_random_blocks(storage, random))
    # An odd width moves every code through every position in a word.
    shape = max(32, len(codes) // 257 + 1), 257
    scale_shape = storage.scale_shape(*shape)
    scales = offsets = None
    if element.scale_bytes == 1:
        scales = np.resize(np.arange(255, dtype=np.uint8), scale_shape)
    elif element.scale_bytes:
        scales = random.uniform(0.5, 2, scale_shape).astype(np.float32)
        scales[0] = 1
    if element.has_offset:
        offsets = (random.uniform(-1, 0, scale_shape) * 2.0**element.bits).astype(np.float32)
    stream = pack(np.resize(codes, shape), element.bits)
    return _stored(Encoded(storage, shape, stream, scales, offsets))


def _gathered(memory: GuardedMemory, matrix: Matrix, ids: Array, expected: Array) -> Output:
    backend, out = memory.backend, memory.output(*expected.shape)
    backend.embed(matrix, backend.upload(ids.astype(np.int32)[:, None]), out)
    return Output("values", backend.read(out), expected, exact=True)


def run_gather(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    encoded = encoded_of(case, arrays)
    ids = arrays.get("ids", np.arange(encoded.shape[0]))
    if ids.min() < 0 or ids.max() >= encoded.shape[0]:
        raise ValueError("a token id is outside the matrix")
    expected = reference_decode(encoded)[ids]
    return [_gathered(memory, memory.backend.load(encoded), ids, expected)]


def make_encode(case: Case, random: Generator) -> Arrays:
    weights = _weights(random, *case.take("rows columns"))
    columns = weights.shape[1]
    weights[0] = (np.arange(columns) % 57 - 28) / 4  # ties
    weights[1] = 0.3
    weights[2] = -0.0
    weights[3] *= np.float32(1e-38)
    weights[4] *= np.exp2(random.integers(-30, 0, columns))
    if case.scale != "tensor":
        weights[5] = np.clip(weights[5], -1, 1) * np.float32(3e38)
    return {"weights": weights}


def run_encode(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    """Compares the device's encoder and digest against the host's."""
    if not memory.backend.has_own_encoder:
        raise Skipped("this backend uses the host's encoder, which would be compared with itself")
    source = ArraySource(arrays["weights"])
    with warnings.catch_warnings(action="ignore", category=DtypesweepWarning):
        matrix = memory.backend.pack(source, case.storage)
        encoded = Encoder(source, case.storage).encode()
    found, expected = (
        np.array(hashes, np.uint64)[:, None].view(np.uint32).astype(np.float64)
        for hashes in (memory.backend.hash_matrix(matrix), hash_matrix(encoded))
    )
    # The values say which weight is wrong, and the hashes see what decoding would hide.
    return [
        _gathered(memory, matrix, np.arange(source.shape[0]), reference_decode(encoded)),
        Output("hashes of codes, scales and offsets", found, expected, exact=True),
    ]


def encoded_weights(case: Case, random: Generator) -> Arrays:
    source = ArraySource(_weights(random, *case.take("rows columns")))
    return _stored(Encoder(source, case.storage).encode())


def make_embed(case: Case, random: Generator) -> Arrays:
    tokens, rows = case.take("tokens rows")
    return encoded_weights(case, random) | {"ids": np.resize(random.permutation(rows), tokens)}


def make_linear(case: Case, random: Generator) -> Arrays:
    tokens, rows, columns = case.take("tokens rows columns")
    arrays = encoded_weights(case, random) | {"x": normal(random, tokens, columns)}
    if "range" in case.sizes:
        arrays["x"][1::2, columns // 2] = 1e4
        arrays["x"] *= np.geomspace(1e-20, 1e20, tokens, dtype=np.float32)[:, None]
    if "relu" in case.sizes or "residual" in case.sizes:
        arrays["bias"] = normal(random, 1, rows)
    if "residual" in case.sizes:
        arrays["residual"] = normal(random, tokens, rows)
    return arrays


def run_linear(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    encoded, x, relu = encoded_of(case, arrays), arrays["x"], "relu" in case.sizes
    terms = arrays.get("bias"), arrays.get("residual")
    expected = reference.linear(x, reference_decode(encoded), *terms, relu)
    out = memory.output(*expected.shape)
    matrix, backend = memory.backend.load(encoded), memory.backend
    bias, residual = map(memory.optional_input, terms)
    backend.linear(memory.input(x), matrix, out, bias, residual, relu)
    return [Output("out", backend.read(out), expected, each_row="range" in case.sizes)]


def _embed_shapes(case: Case) -> list[Shape]:
    return [EmbedShape(case.storage)]


def _linear_shapes(case: Case) -> list[Shape]:
    tokens, rows, columns = case.take("tokens rows columns")
    return [LinearShape(case.storage, tokens, rows, columns, case.kernels)]


OPS = {
    "decode": Op(make_decode, run_gather, _embed_shapes),
    "encode": Op(make_encode, run_encode, lambda c: [EncodeShape(c.storage), *_embed_shapes(c)]),
    "embed": Op(make_embed, run_gather, _embed_shapes),
    "linear": Op(make_linear, run_linear, _linear_shapes),
}
