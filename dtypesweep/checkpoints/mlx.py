"""Undoes what mlx-lm does to a checkpoint as it converts one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.checkpoints.tensor_file import FloatTensor
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.blocks import Attention, Mamba2, Mlp
from dtypesweep.spec.master import MasterTensor
from dtypesweep.spec.tensors import HEAD

_GRANITE_GATE = re.compile(r"(.*\.)(mlp|block_sparse_moe\.experts\.\d+)\.gate_proj\.weight")


@dataclass(frozen=True)
class JoinedRows:
    """Two matrices of one shape, the second below the first."""

    first: FloatTensor
    second: FloatTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return 2 * self.first.shape[0], *self.first.shape[1:]

    def rows(self, rows: slice) -> Array:
        half = self.first.shape[0]
        upper = slice(rows.start, min(rows.stop, half))
        lower = slice(max(rows.start - half, 0), rows.stop - half)
        parts = (self.first, upper), (self.second, lower)
        return np.vstack([matrix.rows(span) for matrix, span in parts if span.start < span.stop])


def with_granite_mlps_joined(
    model: Mapping[str, FloatTensor],
) -> dict[str, FloatTensor | JoinedRows]:
    """MLX splits Granite's input_linear into a gate and an up matrix, and renames the MLP."""
    tensors: dict[str, FloatTensor | JoinedRows] = dict(model)
    for found in filter(None, map(_GRANITE_GATE.fullmatch, model)):
        gate, up, down = (
            f"{found[1]}{found[2]}.{part}_proj.weight" for part in ("gate", "up", "down")
        )
        ours = found[1] + ("shared_mlp" if found[2] == "mlp" else found[2])
        is_whole = up in model and down in model and model[gate].shape == model[up].shape
        if is_whole and f"{ours}.input_linear.weight" not in model:
            tensors[f"{ours}.input_linear.weight"] = JoinedRows(model[gate], model[up])
            tensors[f"{ours}.output_linear.weight"] = tensors.pop(down)
            del tensors[gate], tensors[up]
    return tensors


def is_mlx_convolution(name: str, shape: tuple[int, ...]) -> bool:
    """MLX stores one as [channels, taps, 1], which holds the values in the usual order."""
    return name.endswith("conv1d.weight") and shape[2:] == (1,) and shape[1] > 1


def _folded_factors(model: Architecture) -> dict[str, Array | float]:
    """Gives what MLX multiplies each weight's rows by. It leaves v_proj and biases as they are."""
    factors: dict[str, Array | float] = {
        model.embedding: model.embedding_factor,
        HEAD: model.logit_factor,
    }
    for index, branch in model.branches():
        before, after = branch.input_factor, branch.output_factor
        by_matrix: dict[str, Array | float] = {}
        match block := branch.block:
            case Mamba2():
                by_matrix = {
                    "in_proj": before * np.repeat(block.factors, block.part_widths),
                    "out_proj": after,
                }
            case Attention():
                by_matrix = {"q_proj": before, "k_proj": before, "o_proj": after}
            case Mlp():
                by_matrix = {"gate_proj": block.gate_factor, "down_proj": after}
        prefix = f"{model.layer_name(index)}.{branch.name}"
        factors |= {f"{prefix}.{name}.weight": factor for name, factor in by_matrix.items()}
    return factors


def with_falcon_multipliers_unfolded(
    model: Architecture, tensors: Mapping[str, MasterTensor]
) -> dict[str, MasterTensor]:
    """MLX folds Falcon-H1's multipliers into the weights, and leaves them in the config too."""
    factors = _folded_factors(model)
    return {
        name: tensor.scaled(1 / factors[name]) if name in factors else tensor
        for name, tensor in tensors.items()
    }
