"""Which variant of a kernel serves a problem, and with what geometry."""

import functools
from dataclasses import dataclass

from dtypesweep.backends.gpu.driver import Target
from dtypesweep.backends.gpu.layout import K_TILE, WARP, Tiling, ceil_div
from dtypesweep.backends.gpu.source import Program
from dtypesweep.formats.scalings import BY_RANGE
from dtypesweep.formats.storage import Storage

BFLOAT16_BITS = 8
INPUT_TERMS = 3
_MATRIX_CORE_ROWS = 16
_BLOCK_THREADS = 256
_TILED_SIDE = 128
# Up to this many tokens, reading the weights once for each is the quickest way.
_VECTOR_TOKENS = {"portable": 8, "matrix": 2}
_FEW_TOKENS = 16
_LEAST_K_TILES_PER_SPLIT = 4
# A short matrix gets fewer rows a block, until there are this many blocks.
_LEAST_BLOCKS = 128
_LEAST_WARPS = 4
_ATTENTION_SIDE = 16
_LEAST_KEYS_PER_SPLIT = 64
# Weights beyond this would push each other out of the cache before they were used.
PREFETCH_BYTES = 16 << 20


@dataclass(frozen=True)
class Plan:
    program: Program
    blocks: int
    threads: int


@dataclass(frozen=True)
class SplitPlan(Plan):
    # This many blocks share each output, and a later kernel combines what they leave.
    splits: int = 1


@dataclass(frozen=True)
class LinearPlan(SplitPlan):
    k_tiles_per_split: int = 0
    block_tokens: int = 1


def format_program(file: str, storage: Storage, **definitions: int) -> Program:
    element, scaling = storage.element.device_type, storage.scaling.device_type(storage.element)
    return Program.of(
        file, FORMAT=element, SCALING=scaling, GROUP=storage.group or 0, **definitions
    )


def encode(storage: Storage) -> Program:
    """Only the digest is needed for a scaling that the host encodes."""
    return format_program("encode" if storage.scaling == BY_RANGE else "digest", storage)


def _vector(tiling: Tiling, tokens: int, target: Target, processors: int) -> LinearPlan:
    bits = tiling.storage.dtype.bits
    run_words = tiling.run_codes * bits // 32
    row_tiles = 4 if run_words <= 6 else 2 if run_words <= 8 else 1
    while row_tiles > 1 and tiling.tiles * tokens < row_tiles * _LEAST_BLOCKS:
        row_tiles //= 2
    blocks = ceil_div(tiling.tiles, row_tiles) * tokens
    # As many warps as can run at once, and then no more than share the K-tiles evenly.
    most = target.most_warps
    warps = max(_LEAST_WARPS, most // ceil_div(blocks, processors))
    warps = ceil_div(tiling.k_tiles, ceil_div(tiling.k_tiles, warps))
    program = format_program("linear_vector", tiling.storage, ROW_TILES=row_tiles, MOST_WARPS=most)
    return LinearPlan(program, blocks, warps * WARP)


def _split_k(
    program: Program, tiling: Tiling, tokens: int, block: tuple[int, int], wanted_blocks: int
) -> LinearPlan:
    blocks = ceil_div(tokens, block[0]) * ceil_div(tiling.rows, block[1])
    splits = max(1, min(wanted_blocks // blocks, tiling.k_tiles // _LEAST_K_TILES_PER_SPLIT))
    k_tiles_per_split = ceil_div(tiling.k_tiles, splits)
    splits = ceil_div(tiling.k_tiles, k_tiles_per_split)
    return LinearPlan(program, blocks * splits, _BLOCK_THREADS, splits, k_tiles_per_split, block[0])


def _weight_terms(storage: Storage) -> tuple[int, bool]:
    """Says how many bfloat16 terms a weight takes, and whether its scale is left for the sums."""
    element = storage.element
    level_terms = ceil_div(element.level_bits, BFLOAT16_BITS)
    if not storage.scaling.adds_bits(element):
        return level_terms, False
    if level_terms == 1 and (storage.group or K_TILE) % K_TILE == 0:
        return 1, True
    return INPUT_TERMS, False


def _matrix(tiling: Tiling, tokens: int, target: Target, processors: int) -> LinearPlan:
    terms, scale_sums = _weight_terms(tiling.storage)
    # A lane of WMMA holds two or four times the operands, and has registers for one tile of rows.
    one_tile = str(target.matrix_cores).startswith("wmma")
    few = tokens <= 2 * _FEW_TOKENS
    row_tiles = 2 if terms == 1 and not one_tile else 1
    block_tokens = _FEW_TOKENS if few else 64
    # Only the narrowest codes, with no offsets to hold, leave registers for a second block.
    resident = (
        2 if few and tiling.storage.dtype.bits <= 4 and not tiling.storage.element.has_offset else 1
    )
    program = format_program(
        "linear_matrix",
        tiling.storage,
        BLOCK_TOKENS=block_tokens,
        ROW_TILES=row_tiles,
        WEIGHT_TERMS=terms,
        SCALE_SUMS=int(scale_sums),
        RESIDENT_BLOCKS=resident,
    )
    block_rows = _BLOCK_THREADS // target.wave * row_tiles * _MATRIX_CORE_ROWS
    return _split_k(program, tiling, tokens, (block_tokens, block_rows), resident * processors)


@functools.lru_cache(1024)
def linear(
    tiling: Tiling, tokens: int, kernels: str, target: Target, processors: int
) -> LinearPlan:
    if tokens <= _VECTOR_TOKENS[kernels]:
        return _vector(tiling, tokens, target, processors)
    if kernels == "matrix":
        return _matrix(tiling, tokens, target, processors)
    program = format_program("linear_tiled", tiling.storage)
    return _split_k(program, tiling, tokens, (_TILED_SIDE, _TILED_SIDE), 2 * processors)


def split_inputs(block_tokens: int) -> Program:
    return Program.of("split_inputs", BLOCK_TOKENS=block_tokens)


def conv(taps: int, sequences: int, length: int, channels: int) -> Plan:
    span = max(1 if length == 1 else 16, taps - 1)
    threads = sequences * ceil_div(length, span) * channels
    return Plan(Program.of("conv", WIDTH=taps, SPAN=span), ceil_div(threads, 128), 128)


def scan(states: int, shared_decay: bool, length: int, groups: int, group_channels: int) -> Plan:
    """`groups` counts those of every sequence."""
    lanes = min(8 if states <= 128 else 16, 1 << (states - 1).bit_length())
    channels = max(16, 128 // lanes)
    # Shared memory holds a span of every thread's outputs, and of B and C.
    span = 1 if length == 1 else 4 * lanes if states <= 32 else 16 if states <= 128 else 4
    program = Program.of(
        "scan",
        STATE=states,
        LANES=lanes,
        CHANNELS=channels,
        SPAN=span,
        SHARED_DECAY=int(shared_decay),
    )
    return Plan(program, groups * ceil_div(group_channels, channels), lanes * channels)


def rounded_scan(storage: Storage, states: int, channels: int) -> Plan:
    """`channels` counts those of every sequence."""
    lanes = min(WARP, 1 << (ceil_div(states, 4) - 1).bit_length())
    program = Program.of(
        "rounded_scan", FORMAT=storage.element.device_type, STATE=states, LANES=lanes
    )
    return Plan(program, ceil_div(channels * lanes, 128), 128)


def attention(
    head_width: int, queries: int, kv_heads: int, window: int, processors: int
) -> SplitPlan:
    """`queries` counts those of one KV head, and `kv_heads` those of every sequence."""
    rows = 1 if queries <= _ATTENTION_SIDE else 4
    blocks = kv_heads * ceil_div(queries, rows * _ATTENTION_SIDE)
    splits = max(1, min(2 * processors // blocks, window // _LEAST_KEYS_PER_SPLIT))
    program = Program.of("attention", HEAD_WIDTH=head_width, ROWS=rows)
    return SplitPlan(program, blocks * splits, _BLOCK_THREADS, splits)
