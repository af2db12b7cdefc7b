"""NVIDIA's compiler states no occupancy, so it is worked out from the chip's published limits."""

from dtypesweep.backends.gpu.layout import WARP, ceil_div

# A multiprocessor's most warps and KiB of shared memory, from CCCL's `arch_traits`.
_LIMITS = {
    75: (32, 64),
    **dict.fromkeys((86, 88, 89, 120, 121), (48, 100)),
    80: (64, 164),
    87: (48, 164),
    **dict.fromkeys((90, 100, 103), (64, 228)),
    110: (48, 228),
}
_SCHEDULERS = 4
_REGISTERS_PER_LANE = 512
_REGISTER_GRAIN = 8


def occupancy(capability: int, threads: int, registers: int, shared_bytes: int) -> int | None:
    """Gives the warps that each scheduler holds at once, or None for a chip that is not listed."""
    if capability not in _LIMITS or not threads:
        return None
    most_warps, shared_kib = _LIMITS[capability]
    reserved, grain = (1024, 128) if capability >= 80 else (0, 256)
    block_warps = ceil_div(threads, WARP)
    grains = ceil_div(registers, _REGISTER_GRAIN)
    warps_with_registers = _REGISTERS_PER_LANE // _REGISTER_GRAIN // grains
    by_warps = min(most_warps, _SCHEDULERS * warps_with_registers) // block_warps
    by_memory = (shared_kib << 10) // grain // max(1, ceil_div(shared_bytes + reserved, grain))
    blocks = min(by_warps, by_memory)
    return blocks * block_warps // _SCHEDULERS
