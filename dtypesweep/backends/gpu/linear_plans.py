"""Which of the linear kernels serves a product, and with what geometry."""

import functools
from dataclasses import dataclass, replace

from dtypesweep.backends.gpu.driver import Target
from dtypesweep.backends.gpu.layout import K_TILE, WARP, Tiling, ceil_div
from dtypesweep.backends.gpu.plans import (
    BLOCK_THREADS,
    MATRIX_CORE_ROWS,
    Plan,
    SplitPlan,
    format_program,
)
from dtypesweep.backends.gpu.source import Program
from dtypesweep.formats.elements import Binary, Signed, Unsigned
from dtypesweep.formats.storage import Storage

_BFLOAT16_BITS = 8
_FLOAT16_BITS = 11
_TILED_SIDE = 128
# Up to this many tokens, reading the weights once for each is the quickest way.
_VECTOR_TOKENS = {"portable": 8, "matrix": 2}
_FEW_TOKENS = 16
_LEAST_K_TILES_PER_SPLIT = 4
# A short matrix gets fewer rows a block, until there are this many blocks.
_LEAST_BLOCKS = 128
_LEAST_WARPS = 4
# Weights beyond this would push each other out of the cache before they were used.
_CACHED_BYTES = 16 << 20
# Above this, decoding is not what limits one token.
_SINGLE_BITS = 4
# linear_single's blocks have 16 rows or more, too many for a shorter matrix to fill the chip.
_LEAST_SINGLE_ROWS = 1024
_MOST_SINGLE_TILES = 8
# It holds a token in shared memory, and each of these sizes is a variant. With more, CDNA would
# hold one block at a time.
_SINGLE_K_TILES = 24, 48


@dataclass(frozen=True)
class Product:
    """`conv_taps` asks a TokenPlan for the convolution that follows."""

    tiling: Tiling
    tokens: int
    conv_taps: int = 0


@dataclass(frozen=True)
class InputSplit:
    """How `split_inputs` leaves a block's tokens: see kernels/operators/linear/split_layout.h."""

    block_tokens: int
    in_float16: bool

    @property
    def program(self) -> Program:
        half_terms = int(self.in_float16)
        return Program.of("split_inputs", BLOCK_TOKENS=self.block_tokens, HALF_TERMS=half_terms)

    @property
    def bytes_per_token_k_tile(self) -> int:
        terms, factor_bytes = 2 if self.in_float16 else 3, 8
        return K_TILE * 2 * terms + factor_bytes


@dataclass(frozen=True)
class TokenPlan(Plan):
    """A block takes one token.

    `argument` is the kernel's last: whether linear_vector prefetches, or linear_single's splits.
    """

    argument: int


@dataclass(frozen=True)
class BlockPlan(SplitPlan):
    k_tiles_per_split: int = 0
    inputs: InputSplit | None = None


def _even_split(count: int, most_parts: int) -> int:
    """Gives the fewest parts that are no longer than `most_parts` would be."""
    return ceil_div(count, ceil_div(count, most_parts))


def _light_warps(target: Target) -> int:
    """Counts the warps of a block whose threads hold little."""
    return target.most_warps * 3 // 2


def _vector(product: Product, target: Target, processors: int) -> TokenPlan:
    tiling = product.tiling
    run_words = tiling.run_codes * tiling.storage.dtype.bits // 32
    row_tiles = most_tiles = 4 if run_words <= 6 else 2 if run_words <= 8 else 1
    while row_tiles > 1 and tiling.tiles * product.tokens < row_tiles * _LEAST_BLOCKS:
        row_tiles //= 2
    blocks = ceil_div(tiling.tiles, row_tiles) * product.tokens
    most = _light_warps(target) if 4 * row_tiles == most_tiles else target.most_warps
    # As many warps as can run at once.
    warps = _even_split(tiling.k_tiles, max(_LEAST_WARPS, most // ceil_div(blocks, processors)))
    variant = {"ROW_TILES": row_tiles, "MOST_WARPS": most, "CONV_TAPS": product.conv_taps}
    program = format_program("linear_vector", tiling.storage, **variant)
    return TokenPlan(program, blocks, warps * WARP, tiling.sizes[0] <= _CACHED_BYTES)


def _suits_single(tiling: Tiling, target: Target) -> bool:
    element, group = tiling.storage.element, tiling.storage.group or K_TILE
    if not isinstance(element, Signed | Unsigned | Binary) or element.bits > _SINGLE_BITS:
        return False
    # With this little to decode for each byte, linear_vector keeps up with memory, and better.
    streams = element.bits > 2 and group % K_TILE == 0 and tiling.sizes[0] > _CACHED_BYTES
    fits = tiling.rows >= _LEAST_SINGLE_ROWS and tiling.k_tiles <= _SINGLE_K_TILES[-1]
    return target.multiplies_float16 and fits and not streams


def _single(product: Product, target: Target, processors: int) -> TokenPlan:
    tiling, waves = product.tiling, _light_warps(target) * WARP // target.wave
    tiles = ceil_div(tiling.rows, MATRIX_CORE_ROWS)
    block_tiles = min(_MOST_SINGLE_TILES, waves, ceil_div(tiles * product.tokens, processors))
    splits = _even_split(tiling.k_tiles, waves // block_tiles)
    k_tiles = min(most for most in _SINGLE_K_TILES if most >= tiling.k_tiles)
    sizes = {"MOST_K_TILES": k_tiles, "MOST_WAVES": waves, "CONV_TAPS": product.conv_taps}
    program = format_program("linear_single", tiling.storage, **sizes)
    blocks = ceil_div(tiles, block_tiles) * product.tokens
    return TokenPlan(program, blocks, block_tiles * splits * target.wave, splits)


def _split_k(
    program: Program, tiling: Tiling, tokens: int, block: tuple[int, int], wanted_blocks: int
) -> BlockPlan:
    blocks = ceil_div(tokens, block[0]) * ceil_div(tiling.rows, block[1])
    splits = max(1, min(wanted_blocks // blocks, tiling.k_tiles // _LEAST_K_TILES_PER_SPLIT))
    k_tiles_per_split = ceil_div(tiling.k_tiles, splits)
    splits = ceil_div(tiling.k_tiles, k_tiles_per_split)
    return BlockPlan(program, blocks * splits, BLOCK_THREADS, splits, k_tiles_per_split)


@dataclass(frozen=True)
class _WeightTerms:
    count: int
    # Whether the scale is left for the sums.
    scale_sums: bool = False
    in_float16: bool = False


def _weight_terms(storage: Storage, target: Target) -> _WeightTerms:
    element = storage.element
    if not storage.scaling.adds_bits(element):
        if element.level_bits == _FLOAT16_BITS and target.multiplies_float16:
            return _WeightTerms(1, in_float16=True)
        return _WeightTerms(ceil_div(element.level_bits, _BFLOAT16_BITS))
    if element.level_bits <= _BFLOAT16_BITS and (storage.group or K_TILE) % K_TILE == 0:
        return _WeightTerms(1, True, target.multiplies_float16)
    return _WeightTerms(3)


def _matrix(tiling: Tiling, tokens: int, target: Target, processors: int) -> BlockPlan:
    terms, few = _weight_terms(tiling.storage, target), tokens <= 2 * _FEW_TOKENS
    # A lane of WMMA holds two or four times the operands, and has registers for one tile of rows.
    one_tile = str(target.matrix_cores).startswith("wmma")
    row_tiles = 2 if terms.count == 1 and not one_tile else 1
    inputs = InputSplit(_FEW_TOKENS if few else 64, terms.in_float16)
    # Only the narrowest codes, with no offsets to hold, leave registers for a second block.
    light = tiling.storage.dtype.bits <= 4 and not tiling.storage.element.has_offset
    resident = 2 if few and light else 1
    program = format_program(
        "linear_matrix",
        tiling.storage,
        BLOCK_TOKENS=inputs.block_tokens,
        ROW_TILES=row_tiles,
        HALF_TERMS=int(terms.in_float16),
        WEIGHT_TERMS=terms.count,
        SCALE_SUMS=int(terms.scale_sums),
        RESIDENT_BLOCKS=resident,
    )
    block = inputs.block_tokens, BLOCK_THREADS // target.wave * row_tiles * MATRIX_CORE_ROWS
    plan = _split_k(program, tiling, tokens, block, resident * processors)
    return replace(plan, inputs=inputs)


@functools.lru_cache(1024)
def linear(
    product: Product, kernels: str, target: Target, processors: int
) -> TokenPlan | BlockPlan:
    tiling, tokens = product.tiling, product.tokens
    if tokens <= _VECTOR_TOKENS[kernels]:
        single = kernels == "matrix" and _suits_single(tiling, target)
        return (_single if single else _vector)(product, target, processors)
    if kernels == "matrix":
        return _matrix(tiling, tokens, target, processors)
    program = format_program("linear_tiled", tiling.storage)
    return _split_k(program, tiling, tokens, (_TILED_SIDE, _TILED_SIDE), 2 * processors)
