"""The smoke block: Mamba's scan with one state, B = C = 1 and no gate."""

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.operators import Operators, Scan
from dtypesweep.models.blocks.parts import project, split_columns
from dtypesweep.models.mounted import MountedWeights


def run_smoke(mounted: MountedWeights, x: Array, ops: Operators | None = None) -> Array:
    """Both `x` and the result are [batch, tokens, width]."""
    backend, master = mounted.backend, mounted.model.master
    ops = ops or backend
    (batch, length, width), inner = x.shape, master.architecture.inner
    with mounted.block(master.layer(0)) as weights:
        projected = project(
            ops, backend.upload(x.reshape(-1, width)), weights, "in_proj", 2 * inner
        )
        u, delta = split_columns(projected, inner, inner)
        ones = backend.upload(np.ones((batch * length, 1), np.float32))
        state, y = backend.empty(batch * inner, 1), backend.empty(*u.shape)
        backend.zero(state)
        a_log, skip = weights.tensors["mixer.A_log"], weights.tensors["mixer.D"]
        backend.scan(Scan(u, delta, a_log, ones, ones, state, skip), y)
        return backend.read(project(ops, y, weights, "out_proj", width)).reshape(x.shape)
