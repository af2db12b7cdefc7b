"""Mamba: a selective scan in every layer, and nothing else."""

import math

from dtypesweep.spec.architecture import Architecture, Branch, Names
from dtypesweep.spec.blocks import Mamba
from dtypesweep.spec.model_type import SCAN_BIASES, ModelType

TYPE = ModelType(
    name="mamba",
    sublayers={"norm": ({"mixer": Mamba()},)},
    names=Names(),
    only_mamba=True,
    biases=SCAN_BIASES,
    tied=True,
    groups_and_states=(8, 128),
)


def preset(width: int, depth: int, vocabulary: int = 50280) -> Architecture:
    mixer = Branch("mixer", Mamba(inner=2 * width, rank=math.ceil(width / 16)))
    return TYPE.model([[[mixer]]] * depth, width=width, vocabulary=vocabulary)


PRESETS = {
    "mamba-130m": preset(width=768, depth=24),
    "mamba-370m": preset(width=1024, depth=48),
    "mamba-790m": preset(width=1536, depth=48),
    "mamba-1.4b": preset(width=2048, depth=48),
    "mamba-2.8b": preset(width=2560, depth=64),
}
