"""One layer of a language model: a norm, and a mixer between two projections."""

from dtypesweep.backends.operators import Operators, Tensor
from dtypesweep.models.blocks import mamba, mamba2
from dtypesweep.models.blocks.parts import LayerState, project
from dtypesweep.models.mounted import MountedBlock
from dtypesweep.spec.architecture import Architecture

_MIXERS = {"mamba": mamba.mix, "falcon_mamba": mamba.mix, "mamba2": mamba2.mix}


def run_layer(
    ops: Operators, architecture: Architecture, weights: MountedBlock, x: Tensor, state: LayerState
) -> None:
    """x += mixer(rmsnorm(x)), in place."""
    normed = ops.empty(*x.shape)
    ops.rmsnorm(x, weights.tensors["norm.weight"], normed, architecture.epsilon)
    projected = project(ops, normed, weights, "in_proj", architecture.projected)
    y = _MIXERS[architecture.family](ops, architecture, weights, projected, state)
    bias = weights.tensors.get("mixer.out_proj.bias")
    ops.linear(y, weights.matrices["mixer.out_proj.weight"], x, bias, residual=x)
