"""Seeded master weights for any architecture, drawn as Mamba initialises them."""

import math

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.spec import seeded
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.master import Master, MasterTensor
from dtypesweep.spec.tensors import kind_of

# A model of up to this many parameters is drawn once and kept; a larger one is drawn as it is read.
_KEPT_PARAMETERS = 150_000_000
_DELTA_RANGE = 0.001, 0.1
# These write to the residual stream, and are drawn smaller the more layers there are.
_LAST_MATRICES = "out_proj", "o_proj", "down_proj", "output_linear"


def _draw(architecture: Architecture, seed: int, name: str, start: int, stop: int) -> Array:
    def between(low: float, high: float) -> Array:
        unit = seeded.uniform(seed, name, start, stop, 0.5).astype(np.float64) + 0.5
        return low + (high - low) * unit

    spec = architecture.tensors[name]
    if name == architecture.embedding:
        return seeded.normal(seed, name, start, stop, 0.02)
    if spec.role in ("norm", "skip"):
        return np.ones(stop - start)
    if spec.role == "a_log":
        by_head = len(spec.shape) == 1
        return np.log(between(1, 16) if by_head else np.arange(start, stop) % spec.shape[1] + 1.0)
    if spec.role == "step_bias":
        return np.log(np.expm1(np.exp(between(*np.log(_DELTA_RANGE)))))
    weight = architecture.tensors[name.replace(".bias", ".weight")] if spec.role == "bias" else spec
    is_last = kind_of(name).endswith(_LAST_MATRICES)
    inputs = weight.shape[-1] * (architecture.depth if is_last else 1)
    return seeded.uniform(seed, name, start, stop, 1 / math.sqrt(inputs))


def seeded_master(name: str, architecture: Architecture, seed: int) -> Master:
    shapes = {key: spec.shape for key, spec in architecture.tensors.items()}
    keep = sum(map(math.prod, shapes.values())) <= _KEPT_PARAMETERS

    def tensor(tensor_name: str, shape: tuple[int, ...]) -> MasterTensor:
        def reader(rows: slice) -> Array:
            columns = shape[-1]
            span = rows.start * columns, rows.stop * columns
            values = _draw(architecture, seed, tensor_name, *span)
            return values.astype(np.float32, copy=False).reshape(-1, columns)

        # The tensors that no dtype changes are small, and every dtype's run reads them.
        swept = architecture.tensors[tensor_name].swept
        return MasterTensor(tensor_name, shape, reader, keep or not swept)

    tensors = {key: tensor(key, shape) for key, shape in shapes.items()}
    return Master(name, name, architecture, tensors, random=True)


def seeded_matrix(rows: int, columns: int, seed: int) -> MasterTensor:
    def reader(block: slice) -> Array:
        span = block.start * columns, block.stop * columns
        return seeded.normal(seed, "matrix", *span, columns**-0.5).reshape(-1, columns)

    return MasterTensor("matrix", (rows, columns), reader, rows * columns <= _KEPT_PARAMETERS)
