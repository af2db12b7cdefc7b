"""Which of the linear kernels serves a product, and with what geometry."""

import functools
from dataclasses import dataclass, replace

from dtypesweep.backends.gpu.driver import Target
from dtypesweep.backends.gpu.layout import K_TILE, QUARTERS, TILE_ROWS, WARP, Tiling, ceil_div
from dtypesweep.backends.gpu.plans import (
    BLOCK_THREADS,
    MATRIX_CORE_ROWS,
    Plan,
    SplitPlan,
    format_program,
)
from dtypesweep.backends.gpu.source import Program
from dtypesweep.backends.gpu.weight_terms import WeightTerms, weight_terms
from dtypesweep.backends.vendors import FASTEST
from dtypesweep.formats.elements import Binary, Signed, Unsigned

SORT_PAIRS = Program.of("sort_pairs")
_TILED_SIDE = 128
# Up to this many tokens, reading the weights once for each is the quickest way.
_VECTOR_TOKENS = {"portable": 8, "matrix": 2}
# linear_vector's instructions for a weight and a token, where the tiled kernels have about one.
_VECTOR_COST = 3
# Up to this many weights, a second launch to split the inputs costs more than matrix cores save.
_TINY_WEIGHTS = 1 << 16
_FEW_TOKENS = 16
_LEAST_K_TILES_PER_SPLIT = 4
# A short matrix gets fewer rows a block, until this share of the processors has one.
_LEAST_BUSY_SHARE = 15 / 16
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
    """`conv_taps` asks a TokenPlan for the convolution that follows.

    With `experts`, each of the `tokens` is a pair of a token and one of that many matrices.
    """

    tiling: Tiling
    tokens: int
    conv_taps: int = 0
    experts: int = 0
    # Whether 11 bits of each operand would do.
    is_coarse: bool = False

    @property
    def tokens_per_matrix(self) -> int:
        return ceil_div(self.tokens, self.experts or 1)

    def token_blocks(self, block_tokens: int) -> int:
        """With experts, the most that there can be: each may end in a block of one pair."""
        used = min(self.experts, self.tokens) or 1
        return used + (self.tokens - used) // block_tokens

    def program(self, file: str, **definitions: int | str) -> Program:
        by_expert = int(self.experts > 0)
        return format_program(file, self.tiling.storage, **definitions, BY_EXPERT=by_expert)


@dataclass(frozen=True)
class InputSplit:
    """How `split_inputs` leaves a block's tokens: see kernels/operators/linear/split_layout.h."""

    program: Program
    bytes_per_token_k_tile: int


@dataclass(frozen=True)
class TokenPlan(Plan):
    """A block takes one token.

    `argument` is the kernel's last: whether linear_vector prefetches, or linear_single's splits.
    """

    argument: int


@dataclass(frozen=True)
class BlockPlan(SplitPlan):
    k_tiles_per_split: int = 0
    block_tokens: int = 0
    inputs: InputSplit | None = None


def _even_split(count: int, most_parts: int) -> int:
    """Gives the fewest parts that are no longer than `most_parts` would be."""
    return ceil_div(count, ceil_div(count, most_parts))


def _light_warps(target: Target) -> int:
    """Counts the warps of a block whose threads hold little."""
    return target.most_warps * 3 // 2


def _vector(product: Product, target: Target, processors: int) -> TokenPlan:
    tiling = product.tiling
    row_tiles = most_tiles = 4 if tiling.run_words <= 6 else 2 if tiling.run_words <= 8 else 1
    if target.fetches_k_tiles and tiling.run_codes < WARP:
        row_tiles = most_tiles = most_tiles // 2 or 1
    least_blocks = processors * _LEAST_BUSY_SHARE
    while row_tiles > 1 and tiling.tiles * product.tokens < row_tiles * least_blocks:
        row_tiles //= 2
    blocks = ceil_div(tiling.tiles, row_tiles) * product.tokens
    most = _light_warps(target) if 4 * row_tiles == most_tiles else target.most_warps
    # As many warps as can run at once.
    warps = _even_split(tiling.k_tiles, max(_LEAST_WARPS, most // ceil_div(blocks, processors)))
    variant = {"ROW_TILES": row_tiles, "MOST_WARPS": most, "CONV_TAPS": product.conv_taps}
    program = product.program("linear_vector", **variant)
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


def _blocks(
    program: Program, product: Product, block: tuple[int, int], threads: int, wanted_blocks: int
) -> BlockPlan:
    """`block` is the tokens and rows of one. K-tiles are shared out until there are enough."""
    k_tiles = product.tiling.k_tiles
    blocks = product.token_blocks(block[0]) * ceil_div(product.tiling.rows, block[1])
    splits = 1 if product.experts else wanted_blocks // blocks
    k_tiles_per_split = ceil_div(k_tiles, max(1, min(splits, k_tiles // _LEAST_K_TILES_PER_SPLIT)))
    splits = ceil_div(k_tiles, k_tiles_per_split)
    return BlockPlan(program, blocks * splits, threads, splits, k_tiles_per_split, block[0])


def _batch(product: Product, target: Target, processors: int) -> BlockPlan:
    run_words = product.tiling.run_words
    row_tiles = target.most_batch_tiles if run_words <= 8 else 2 if run_words <= 16 else 1
    block = _FEW_TOKENS, K_TILE // WARP * row_tiles * TILE_ROWS
    program = product.program("linear_batch", ROW_TILES=row_tiles)
    # Eight waves on each processor.
    return _blocks(program, product, block, K_TILE, 8 * target.wave // K_TILE * processors)


def _tiled(product: Product, processors: int) -> BlockPlan:
    program = format_program("linear_tiled", product.tiling.storage)
    return _blocks(program, product, (_TILED_SIDE, _TILED_SIDE), BLOCK_THREADS, 2 * processors)


def _matrix_block_tokens(product: Product) -> int:
    return _FEW_TOKENS if product.tokens_per_matrix <= 2 * _FEW_TOKENS else 64


def _matrix_shape(product: Product, terms: WeightTerms, target: Target) -> tuple[int, int]:
    """Gives a wave's tiles of rows, and the blocks that a processor has registers for."""
    storage, few = product.tiling.storage, _matrix_block_tokens(product) == _FEW_TOKENS
    # A lane of WMMA holds two or four times the operands, and has registers for one tile of rows.
    most_tiles = 1 if target.has_wmma else 2
    if few and terms.count > 1:
        return 1, 2 if storage.dtype.bits <= 16 else 1
    if few:
        # Only the narrowest bare codes, with no offsets to hold, leave room for a second block.
        light = storage.dtype.bits <= 4 and not storage.element.has_offset
        return most_tiles, 2 if light and terms.form != "MULTIPLES" else 1
    has_one_term = terms.count == 1 or terms.is_coarse
    # Two tiles leave no room for a second term, or for two offsets, beside the scales.
    fits = terms.form == "LEVELS" or (has_one_term and terms.summed_segments < 2)
    return most_tiles if fits else 1, 1


def _matrix(product: Product, target: Target, processors: int) -> BlockPlan:
    terms, tokens = weight_terms(product.tiling.storage, target), _matrix_block_tokens(product)
    # A bfloat16 term holds too few bits, and with few tokens the products are not what takes time.
    if product.is_coarse and terms.in_float16 and tokens > _FEW_TOKENS and not product.experts:
        terms = replace(terms, is_coarse=True)
    row_tiles, resident = _matrix_shape(product, terms, target)
    layout = {"BLOCK_TOKENS": tokens, "HALF_TERMS": int(terms.in_float16)}
    layout["SUMMED_SEGMENTS"] = terms.summed_segments
    layout |= {"COARSE": 1} if terms.is_coarse else {}
    program = product.program(
        "linear_matrix",
        **layout,
        ROW_TILES=row_tiles,
        WEIGHT_TERMS=terms.count,
        WEIGHT_FORM=terms.form,
        RESIDENT_BLOCKS=resident,
    )
    block = tokens, BLOCK_THREADS // target.wave * row_tiles * MATRIX_CORE_ROWS
    # Two floats, and perhaps a FragmentPair for each quarter.
    factor_bytes = 8 + 16 * QUARTERS * (terms.summed_segments > 0)
    inputs = InputSplit(
        Program.of("split_inputs", **layout, BY_EXPERT=int(product.experts > 0)),
        K_TILE * 2 * terms.input_terms + factor_bytes,
    )
    # On CDNA a block is one wave for each SIMD, and it takes two to hide any latency.
    wanted_blocks = resident * processors * target.wave // WARP
    plan = _blocks(program, product, block, BLOCK_THREADS, wanted_blocks)
    return replace(plan, inputs=inputs)


def _matrix_cores_pay(product: Product, target: Target, processors: int) -> bool:
    """Compares the multiply-adds for each weight, with the tokens that only pad a tile."""
    tiling, tokens = product.tiling, product.tokens_per_matrix

    def padded(step: int) -> int:
        return ceil_div(tokens, step) * step

    if tokens <= _VECTOR_TOKENS["matrix"]:
        # linear_single has a block for 16 rows at best, and pays for 16 tokens to get one.
        fills_chip = 2 * ceil_div(tiling.rows, MATRIX_CORE_ROWS) * tokens >= processors
        return fills_chip and _VECTOR_COST * target.matrix_gain > _FEW_TOKENS
    products = weight_terms(tiling.storage, target).products * padded(_matrix_block_tokens(product))
    if tokens > _VECTOR_TOKENS["portable"]:
        return products < padded(_FEW_TOKENS) * target.matrix_gain
    is_tiny = tiling.rows * tiling.columns <= _TINY_WEIGHTS
    return not is_tiny and products < _VECTOR_COST * tokens * target.matrix_gain


@functools.lru_cache(1024)
def linear(
    product: Product, kernels: str, target: Target, processors: int
) -> TokenPlan | BlockPlan:
    if kernels == FASTEST:
        kernels = "matrix" if _matrix_cores_pay(product, target, processors) else "portable"
    if product.tokens_per_matrix <= _VECTOR_TOKENS[kernels]:
        single = kernels == "matrix" and not product.experts
        single = single and _suits_single(product.tiling, target)
        return (_single if single else _vector)(product, target, processors)
    if kernels == "matrix":
        return _matrix(product, target, processors)
    if product.experts or product.tokens <= _TILED_SIDE - _FEW_TOKENS:
        return _batch(product, target, processors)
    return _tiled(product, processors)
