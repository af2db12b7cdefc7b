"""Which variant of a kernel serves a problem, and its geometry. Linears are in linear_plans.py."""

import functools
from dataclasses import dataclass

from dtypesweep.backends.encoder_constants import for_blocks, for_element, for_nearest, for_ranges
from dtypesweep.backends.gpu.driver import Target
from dtypesweep.backends.gpu.layout import QUARTERS, WARP, Tiling, ceil_div
from dtypesweep.backends.gpu.source import Program
from dtypesweep.formats.codebooks import Codebook
from dtypesweep.formats.elements import NARROW_BITS, Element
from dtypesweep.formats.scalings import BY_RANGE
from dtypesweep.formats.storage import Storage

MATRIX_CORE_ROWS = 16
CHUNK = 32
# With fewer states a chunk's own products are most of the work, and more would not fit a block.
_CHUNKED_STATES = range(33, 257)
# A scan on matrix cores, to the program that does the part of it that needs no state.
PREPARED_BY = {"scan_chunks": "prepare_chunks", "delta_chunks": "prepare_delta"}
_LANE_STATES = 4
# Of one processor.
_SIMDS = 4
_GFX9_SHARED_BYTES = 64 << 10
_FUSED_STATES = 32
_FUSED_SEQUENCES = 16
BLOCK_THREADS = 256
_ATTENTION_SIDE = 16
_LEAST_KEYS_PER_SPLIT = 64


@dataclass(frozen=True)
class Plan:
    program: Program
    blocks: int
    threads: int


@dataclass(frozen=True)
class SplitPlan(Plan):
    # This many blocks share each output, and a later kernel combines what they leave.
    splits: int = 1


def coarse_gram(target: Target, blocks: int = 1) -> Plan:
    # A wave with more outputs loads less for each, but WMMA's lanes lack the registers.
    waves = 8 if target.has_wmma else 4
    return Plan(Program.of("coarse_gram", WAVES=waves), blocks, waves * target.wave)


def format_program(file: str, storage: Storage, **definitions: int | str) -> Program:
    element, scaling = for_element(storage.element), storage.scaling.device_type(storage.element)
    group = storage.group or 0
    return Program.of(file, **element, SCALING=scaling, GROUP=group, **definitions)


@functools.cache
def encode(storage: Storage) -> Program:
    """The program also has the kernels of digest.hip."""
    if storage.scaling == BY_RANGE:
        return format_program("encode", storage)
    return format_program("encode_blocks", storage, **for_blocks(storage))


def search_ranges(storage: Storage) -> Program | None:
    """Gives None unless groups' ranges are searched for. The host fits a tensor's one range."""
    is_searched = storage.fit != "absmax" and storage.element.bits <= NARROW_BITS
    if storage.scaling != BY_RANGE or storage.scale == "tensor" or not is_searched:
        return None
    return Program.of("search_ranges", FORMAT=storage.element.device_type, **for_ranges())


@functools.cache
def round_columns(element: Element) -> Program:
    if isinstance(element, Codebook):
        return Program.of("round_vectors", **for_element(element))
    return Program.of("round_columns", FORMAT=element.device_type, **for_nearest(element))


def conv(taps: int, sequences: int, length: int, channels: int) -> Plan:
    span = max(1 if length == 1 else 16, taps - 1)
    threads = sequences * ceil_div(length, span) * channels
    return Plan(Program.of("conv", WIDTH=taps, SPAN=span), ceil_div(threads, 128), 128)


def scan_kernel(
    states: int, shared_decay: bool, length: int, kernels: str, by_delta_rule: bool
) -> str:
    """The delta rule has a twin of each of Mamba-2's kernels."""
    if length == 1:
        return "delta_step" if by_delta_rule else "scan_step"
    if kernels != "portable" and shared_decay and length >= CHUNK and states in _CHUNKED_STATES:
        return "delta_chunks" if by_delta_rule else "scan_chunks"
    return "delta_rule" if by_delta_rule else "scan"


def _channel_lanes(states: int) -> int:
    """Counts the threads that share a channel's states: a power of two, within one warp."""
    return min(WARP, 1 << (ceil_div(states, _LANE_STATES) - 1).bit_length())


def scan_step(states: int, shared_decay: bool, channels: int) -> Plan:
    """`channels` counts those of every sequence."""
    lanes = _channel_lanes(states)
    program = Program.of("scan_step", STATE=states, LANES=lanes, SHARED_DECAY=int(shared_decay))
    return Plan(program, ceil_div(channels * lanes, BLOCK_THREADS), BLOCK_THREADS)


def linear_and_scan(tiling: Tiling, states: int, sequences: int) -> Plan | None:
    """Gives None where a thread would run out of registers, or two kernels would be quicker."""
    if tiling.columns > BLOCK_THREADS or states > _FUSED_STATES or sequences > _FUSED_SEQUENCES:
        return None
    program = format_program("linear_and_scan", tiling.storage, STATE=states)
    return Plan(program, sequences * ceil_div(tiling.rows * QUARTERS, BLOCK_THREADS), BLOCK_THREADS)


def scan(
    states: int, shared_decay: bool, size: tuple[int, int], target: Target, processors: int
) -> Plan:
    """`size` is the groups of every sequence, and the channels of one."""
    groups, group_channels = size
    # On gfx9 a channel gets more threads if some SIMDs would otherwise have no wave. Elsewhere that
    # would halve the span, and cost more than it gained.
    is_gfx9 = target.wave == 64
    spread = is_gfx9 and 8 * groups * group_channels < _SIMDS * processors * target.wave
    lanes = min(16 if states > 128 or spread else 8, 1 << (states - 1).bit_length())
    channels = max(16, 128 // lanes)
    # Shared memory holds a span of every thread's outputs, of the steps, and of B and C.
    token_bytes = 4 * lanes * channels + 8 * channels + 8 * ceil_div(states, lanes) * lanes
    span = 4 * lanes if states <= 32 else 16 if states <= 128 else 4
    # gfx9's must hold two waves for each SIMD.
    waves = lanes * channels // target.wave
    while is_gfx9 and span * token_bytes * 2 * _SIMDS > _GFX9_SHARED_BYTES * waves:
        span //= 2
    sizes = {"STATE": states, "LANES": lanes, "CHANNELS": channels, "SPAN": span}
    program = Program.of("scan", **sizes, SHARED_DECAY=int(shared_decay))
    return Plan(program, groups * ceil_div(group_channels, channels), lanes * channels)


def delta_rule(states: int, groups: int, group_channels: int) -> Plan:
    """`groups` counts those of every sequence. A thread holds up to 16 states."""
    lanes = max(8, 1 << (ceil_div(states, 16) - 1).bit_length())
    program = Program.of("delta_rule", STATE=states, LANES=lanes)
    return Plan(program, groups * ceil_div(group_channels * lanes, 128), 128)


def delta_step(states: int, channels: int) -> Plan:
    """`channels` counts those of every sequence. With four reductions, fewer lanes suit it."""
    lanes = _channel_lanes(ceil_div(states, 2))
    program = Program.of("delta_step", STATE=states, LANES=lanes)
    return Plan(program, ceil_div(channels * lanes, BLOCK_THREADS), BLOCK_THREADS)


def chunk_program(file: str, states: int, target: Target) -> Program:
    return Program.of(file, STATE=states, HALF_TERMS=int(target.multiplies_float16))


def _square_bytes(target: Target) -> int:
    """Gives the size of `SplitSquare` in kernels/operators/scan/chunks.h."""
    return CHUNK * CHUNK * 2 * (2 if target.multiplies_float16 else 3)


def chunk_bytes(states: int, target: Target) -> tuple[int, int]:
    """Gives the sizes of `Chunk` and `Steps` in kernels/operators/scan/mamba_chunk.h."""
    squares = 2 * ceil_div(states, CHUNK) * _square_bytes(target)
    return squares + (CHUNK + 3) * CHUNK * 4, 6 * CHUNK * 4


def delta_chunk_bytes(states: int, target: Target) -> tuple[int, int]:
    """Gives the sizes of `Directions` and `Updates` in kernels/operators/scan/delta_chunk.h."""
    parts, square = ceil_div(states, CHUNK), _square_bytes(target)
    return 2 * parts * square, (parts + 1) * square + 2 * CHUNK * 4 + 16


def by_chunks(file: str, states: int, heads: int, head_channels: int, target: Target) -> Plan:
    """`heads` counts those of every sequence."""
    blocks = heads * ceil_div(head_channels, MATRIX_CORE_ROWS)
    return Plan(chunk_program(file, states, target), blocks, ceil_div(states, CHUNK) * target.wave)


def rounded_scan(storage: Storage, states: int, channels: int) -> Plan:
    """`channels` counts those of every sequence."""
    lanes = _channel_lanes(states)
    element = storage.element.device_type
    program = Program.of("rounded_scan", FORMAT=element, STATE=states, LANES=lanes)
    return Plan(program, ceil_div(channels * lanes, 128), 128)


def attention(
    head_width: int, queries: int, kv_heads: int, window: int, processors: int
) -> SplitPlan:
    """`queries` counts those of one KV head, and `kv_heads` those of every sequence."""
    rows = 1 if queries <= _ATTENTION_SIDE else 4
    blocks = kv_heads * ceil_div(queries, rows * _ATTENTION_SIDE)
    splits = max(1, min(2 * processors // blocks, window // _LEAST_KEYS_PER_SPLIT))
    program = Program.of("attention", HEAD_WIDTH=head_width, ROWS=rows)
    return SplitPlan(program, blocks * splits, BLOCK_THREADS, splits)
