"""FalconMamba: Mamba, with a norm that has no weights on δ, B and C."""

from dataclasses import replace

from dtypesweep.spec.architecture import Branch
from dtypesweep.spec.blocks import Mamba
from dtypesweep.spec.types import mamba

_BLOCK = Mamba(selection_norm="plain")
TYPE = replace(mamba.TYPE, name="falcon_mamba", sublayers={"norm": ({"mixer": _BLOCK},)})

_LAYERS = [[[Branch("mixer", replace(_BLOCK, inner=8192, rank=256))]]] * 64
PRESETS = {"falcon-mamba-7b": TYPE.model(_LAYERS, width=4096, vocabulary=65024, tied=False)}
