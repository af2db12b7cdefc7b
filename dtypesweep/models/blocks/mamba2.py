"""The mixer of Mamba-2, from the output of in_proj to the input of out_proj."""

from dtypesweep.backends.operators import Operators, Scan, Tensor
from dtypesweep.models.blocks.parts import LayerState, convolve, split_columns
from dtypesweep.models.mounted import MountedBlock
from dtypesweep.spec.architecture import Architecture


def mix(
    ops: Operators,
    architecture: Architecture,
    weights: MountedBlock,
    projected: Tensor,
    state: LayerState,
) -> Tensor:
    inner, b_width = architecture.inner, architecture.groups * architecture.states
    gate, ubc, delta = split_columns(
        projected, inner, architecture.conv_channels, architecture.heads
    )
    u, b, c = split_columns(convolve(ops, ubc, weights, state), inner, b_width, b_width)
    a_log, skip, bias, norm = (
        weights.tensors[f"mixer.{name}"] for name in ("A_log", "D", "dt_bias", "norm.weight")
    )
    before_norm, after_norm = (None, gate) if architecture.norm_before_gate else (gate, None)
    y, limit = ops.empty(*u.shape), architecture.delta_limit
    ops.scan(Scan(u, delta, a_log, b, c, state.scan, skip, bias, before_norm, limit), y)
    ops.rmsnorm(y, norm, y, architecture.epsilon, architecture.groups, after_norm)
    return y
