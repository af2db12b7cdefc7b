"""Mamba-2: a scan with one decay for each head in every layer, and nothing else."""

from dataclasses import replace

from dtypesweep.spec.architecture import Architecture, Branch
from dtypesweep.spec.blocks import Mamba2
from dtypesweep.spec.types import mamba

TYPE = replace(mamba.TYPE, name="mamba2", sublayers={"norm": ({"mixer": Mamba2()},)}, tied=False)


def _preset(width: int, depth: int, vocabulary: int = 50288, groups: int = 1) -> Architecture:
    block = Mamba2(inner=2 * width, states=128, heads=width // 32, groups=groups)
    return TYPE.model([[[Branch("mixer", block)]]] * depth, width=width, vocabulary=vocabulary)


PRESETS = {
    "mamba2-130m": _preset(width=768, depth=24),
    "mamba2-2.7b": _preset(width=2560, depth=64),
    "mamba-codestral-7b": replace(_preset(4096, depth=64, vocabulary=32768, groups=8), tied=False),
}
