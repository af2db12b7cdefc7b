"""The mixer of Mamba and FalconMamba, from the output of in_proj to the input of out_proj."""

from dtypesweep.backends.operators import Operators, Scan, Tensor
from dtypesweep.models.blocks.parts import LayerState, convolve, project, split_columns
from dtypesweep.models.mounted import MountedBlock
from dtypesweep.spec.architecture import Architecture


def mix(
    ops: Operators,
    architecture: Architecture,
    weights: MountedBlock,
    projected: Tensor,
    state: LayerState,
) -> Tensor:
    u, gate = split_columns(projected, architecture.inner, architecture.inner)
    u = convolve(ops, u, weights, state)
    widths = architecture.rank, architecture.states, architecture.states
    delta, b, c = split_columns(project(ops, u, weights, "x_proj", sum(widths)), *widths)
    if architecture.family == "falcon_mamba":
        for part in delta, b, c:
            ops.rmsnorm(part, None, part, architecture.mixer_epsilon)
    delta = project(ops, delta, weights, "dt_proj", architecture.inner)
    a_log, skip = weights.tensors["mixer.A_log"], weights.tensors["mixer.D"]
    y = ops.empty(*u.shape)
    ops.scan(Scan(u, delta, a_log, b, c, state.scan, skip, gate=gate), y)
    return y
