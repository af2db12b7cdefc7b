"""One layer of a language model, over the kinds of block.

A block's `forward` gives its output, or adds it in place to a residual that it is given.
"""

from collections.abc import Callable
from typing import Any

from dtypesweep.backends.operators import Operators, Tensor
from dtypesweep.models.blocks import attention, experts, gated_delta, mamba, mamba2, mlp
from dtypesweep.models.blocks.parts import BlockRun, LayerState
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.spec import blocks
from dtypesweep.spec.architecture import Branch, Sublayer

_FORWARD: dict[type[blocks.Block], Callable[[BlockRun, Any, Tensor, Tensor | None], Tensor]] = {
    blocks.Mamba: mamba.forward,
    blocks.Mamba2: mamba2.forward,
    blocks.GatedDelta: gated_delta.forward,
    blocks.Attention: attention.forward,
    blocks.Mlp: mlp.forward,
    blocks.Experts: experts.forward,
}


def normalise(
    ops: Operators, weights: MountedWeights, index: int, sublayer: Sublayer, x: Tensor
) -> Tensor:
    architecture, normed = weights.model.master.architecture, ops.empty(*x.shape)
    weight = weights.tensors[f"{architecture.layer_name(index)}.{sublayer.norm}.weight"]
    ops.rmsnorm(x, weight, normed, architecture.epsilon)
    return normed


def run_branch(
    ops: Operators,
    weights: MountedWeights,
    index: int,
    branch: Branch,
    normed: Tensor,
    x: Tensor,
    state: LayerState,
) -> None:
    """Adds to `x` in place."""
    layer = weights.model.master.architecture.layer_name(index)
    carried = state.branches[branch.name], state.sequences, state.rounding
    run, inputs = BlockRun(ops, weights, f"{layer}.{branch.name}", *carried), normed
    if branch.input_factor != 1:
        ops.scale_add(normed, branch.input_factor, None, inputs := ops.empty(*x.shape))
    forward = _FORWARD[type(branch.block)]
    if branch.output_factor == 1:
        forward(run, branch.block, inputs, x)
    else:
        ops.scale_add(forward(run, branch.block, inputs, None), branch.output_factor, x, x)


def run_sublayer(
    ops: Operators,
    weights: MountedWeights,
    index: int,
    sublayer: Sublayer,
    x: Tensor,
    state: LayerState,
) -> None:
    normed = normalise(ops, weights, index, sublayer, x)
    for branch in sublayer.branches:
        run_branch(ops, weights, index, branch, normed, x, state)


def run_layer(
    ops: Operators, weights: MountedWeights, index: int, x: Tensor, state: LayerState
) -> None:
    """Changes `x` in place."""
    for sublayer in weights.model.master.architecture.layers[index]:
        run_sublayer(ops, weights, index, sublayer, x, state)
