"""Published shapes, with seeded weights drawn as Mamba initialises them."""

import math
from dataclasses import replace

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.spec import seeded
from dtypesweep.spec.architecture import EMBEDDING, Architecture
from dtypesweep.spec.master import Master, MasterTensor

# A model of up to this many parameters is drawn once and kept; a larger one is drawn as it is read.
_KEPT_PARAMETERS = 150_000_000
_DELTA_RANGE = 0.001, 0.1


def _mamba(width: int, layers: int, vocabulary: int = 50280) -> Architecture:
    return Architecture("mamba", width, 2 * width, layers, vocabulary, rank=width // 16)


def _mamba2(width: int, layers: int, vocabulary: int = 50288) -> Architecture:
    return Architecture("mamba2", width, 2 * width, layers, vocabulary, 128, heads=width // 32)


PRESETS = {
    "mamba-130m": _mamba(768, 24),
    "mamba-370m": _mamba(1024, 48),
    "mamba-790m": _mamba(1536, 48),
    "mamba-1.4b": _mamba(2048, 48),
    "mamba-2.8b": _mamba(2560, 64),
    "falcon-mamba-7b": replace(_mamba(4096, 64, 65024), family="falcon_mamba", tied=False),
    "mamba2-130m": _mamba2(768, 24),
    "mamba2-2.7b": _mamba2(2560, 64),
    "mamba-codestral-7b": replace(_mamba2(4096, 64, 32768), groups=8, tied=False),
}


def _draw(
    architecture: Architecture, seed: int, name: str, inputs: int, start: int, stop: int
) -> Array:
    def between(low: float, high: float) -> Array:
        unit = seeded.uniform(seed, name, start, stop, 0.5).astype(np.float64) + 0.5
        return low + (high - low) * unit

    if name == EMBEDDING:
        return seeded.normal(seed, name, start, stop, 0.02)
    if name.endswith(("norm.weight", "norm_f.weight", ".D")):
        return np.ones(stop - start)
    if name.endswith("A_log"):
        rates = (
            between(1, 16)
            if architecture.heads
            else np.arange(start, stop) % architecture.states + 1.0
        )
        return np.log(rates)
    if name.endswith(("dt_bias", "dt_proj.bias")):
        return np.log(np.expm1(np.exp(between(*np.log(_DELTA_RANGE)))))
    if name.endswith("conv1d.bias"):
        inputs = architecture.taps
    if name.endswith("out_proj.weight"):
        inputs *= architecture.layers
    return seeded.uniform(seed, name, start, stop, 1 / math.sqrt(inputs))


def seeded_master(name: str, architecture: Architecture, seed: int) -> Master:
    shapes = architecture.shapes()
    keep = sum(map(math.prod, shapes.values())) <= _KEPT_PARAMETERS

    def tensor(tensor_name: str, shape: tuple[int, ...]) -> MasterTensor:
        def reader(rows: slice) -> Array:
            columns = shape[-1]
            span = rows.start * columns, rows.stop * columns
            values = _draw(architecture, seed, tensor_name, columns, *span)
            return values.astype(np.float32, copy=False).reshape(-1, columns)

        return MasterTensor(tensor_name, shape, reader, keep)

    tensors = {key: tensor(key, shape) for key, shape in shapes.items()}
    return Master(name, name, architecture, tensors, random=True)


def seeded_matrix(rows: int, columns: int, seed: int) -> MasterTensor:
    def reader(block: slice) -> Array:
        span = block.start * columns, block.stop * columns
        return seeded.normal(seed, "matrix", *span, columns**-0.5).reshape(-1, columns)

    return MasterTensor("matrix", (rows, columns), reader, rows * columns <= _KEPT_PARAMETERS)
