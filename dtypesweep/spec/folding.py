"""Moves multipliers into the weights, for a runtime that has no other place for them."""

from dataclasses import replace

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.spec.architecture import Architecture, Branch
from dtypesweep.spec.blocks import Attention, Mamba2, Mlp
from dtypesweep.spec.master import Master
from dtypesweep.spec.tensors import HEAD

# For a tensor, one factor or one for each output.
Factors = dict[str, Array | float]


def _branch_factors(branch: Branch) -> Factors:
    # The matrices that take the branch's input, each with what multiplies its outputs.
    first: Factors
    match block := branch.block:
        case Mamba2():
            first, last = {"in_proj": np.repeat(block.factors, block.part_widths)}, "out_proj"
        case Attention():
            key_factor = block.scale / block.head_width**-0.5
            first, last = {"q_proj": 1, "k_proj": key_factor, "v_proj": 1}, "o_proj"
        case Mlp(form="gated"):
            first, last = {"gate_proj": block.gate_factor, "up_proj": 1}, block.down
        case _:
            return {}
    factors: Factors = {f"{last}.{part}": branch.output_factor for part in ("weight", "bias")}
    for name, factor in first.items():
        factors |= {f"{name}.weight": factor * branch.input_factor, f"{name}.bias": factor}
    return factors


def weight_factors(model: Architecture) -> Factors:
    """Gives what to multiply tensors by, so that the model needs no multipliers."""
    factors: Factors = {model.embedding: model.embedding_factor, HEAD: model.logit_factor}
    if model.tied:
        factors[model.final_norm] = model.logit_factor / model.embedding_factor
    for index, branch in model.branches():
        prefix = f"{model.layer_name(index)}.{branch.name}"
        factors |= {f"{prefix}.{name}": by for name, by in _branch_factors(branch).items()}
    return {k: factors[k] for k in factors if k in model.tensors and np.any(factors[k] != 1)}


def _plain(branch: Branch) -> Branch:
    match block := branch.block:
        case Mamba2():
            block = replace(block, factors=Mamba2.factors)
        case Attention():
            block = replace(block, scale=block.head_width**-0.5)
        case Mlp():
            block = replace(block, gate_factor=1.0)
    return Branch(branch.name, block)


def folded(master: Master) -> Master:
    """Gives a master that computes the same, with no multipliers."""
    model = master.architecture
    if not (factors := weight_factors(model)):
        return master
    scaled = {name: master.tensors[name].scaled(factor) for name, factor in factors.items()}
    plain = replace(model.with_branches(_plain), embedding_factor=1.0, logit_factor=1.0)
    return replace(master, architecture=plain, tensors=master.tensors | scaled)
