"""The weights and input of the smoke block: welvet's minimal selective scan."""

import math

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.spec import seeded
from dtypesweep.spec.architecture import Architecture, uniform_layers
from dtypesweep.spec.blocks import Smoke
from dtypesweep.spec.master import Master, MasterTensor

SMOKE = "smoke"
DEFAULT_WIDTH = 8
LARGEST_WIDTH = 8192
# Wider than this, the fixed pattern cancels itself.
_WIDEST_PATTERN = 32


def effective_seed(width: int, seed: int | None) -> int | None:
    """None stands for the fixed pattern."""
    return 0 if seed is None and width > _WIDEST_PATTERN else seed


def _pattern(count: int, period: int, step: float) -> Array:
    return (np.arange(count) % period - period // 2).astype(np.float32) * np.float32(step)


def smoke_master(width: int, seed: int | None) -> Master:
    seed, inner = effective_seed(width, seed), 2 * width

    def matrix(name: str, rows: int, columns: int, period: int) -> Array:
        if seed is None:
            return _pattern(rows * columns, period, 0.01).reshape(rows, columns)
        deviation = 1 / math.sqrt(columns)
        return seeded.normal(seed, name, 0, rows * columns, deviation).reshape(rows, columns)

    arrays = {
        "in_proj.weight": matrix("in_proj", 2 * inner, width, 17),
        "A_log": (np.arange(1, inner + 1, dtype=np.float32) * np.float32(-0.1))[:, None],
        "D": np.ones(inner, np.float32),
        "out_proj.weight": matrix("out_proj", width, inner, 13),
    }
    architecture = Architecture(SMOKE, width, 0, uniform_layers(Smoke(inner=inner), 1))
    named = {f"{architecture.layer_name(0)}.mixer.{name}": array for name, array in arrays.items()}
    tensors = {name: MasterTensor.of(name, array) for name, array in named.items()}
    return Master(SMOKE, SMOKE, architecture, tensors)


def smoke_input(batch: int, length: int, width: int, seed: int | None) -> Array:
    seed, count = effective_seed(width, seed), batch * length * width
    values = _pattern(count, 7, 0.05) if seed is None else seeded.normal(seed, "x", 0, count, 1)
    return values.reshape(batch, length, width)
