"""The smoke block: Mamba's scan with one state, B = C = 1 and no gate."""

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.operators import Operators, Scan
from dtypesweep.models.blocks.parts import BlockRun, split_columns
from dtypesweep.models.mounted import MountedWeights


def run_smoke(mounted: MountedWeights, x: Array, ops: Operators | None = None) -> Array:
    """Both `x` and the result are [batch, tokens, width]."""
    backend, layer = mounted.backend, mounted.model.master.architecture.layer_name(0)
    run, (batch, length, width) = BlockRun(ops or backend, mounted, f"{layer}.mixer"), x.shape
    with mounted.holding_layer(0):
        projected = run.project(backend.upload(x.reshape(-1, width)), "in_proj")
        u, delta = split_columns(projected, 2 * width, 2 * width)
        ones = backend.upload(np.ones((batch * length, 1), np.float32))
        backend.zero(state := backend.empty(batch * 2 * width, 1))
        y = run.scan(Scan(u, delta, run.tensor("A_log"), ones, ones, state, run.tensor("D")))
        return backend.read(run.project(y, "out_proj")).reshape(x.shape)
