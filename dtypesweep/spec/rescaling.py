"""Moves a factor for each channel between neighbouring tensors, which changes no output.

The tensor that makes a channel is divided by its factor, and the columns that take it are
multiplied by the same.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.spec.architecture import Architecture, Branch, Sublayer
from dtypesweep.spec.blocks import Attention, Experts, GatedDelta, Mamba2, Mlp
from dtypesweep.spec.master import Master

# A factor for each channel, by the name of the tensor that makes the channels.
Factors = Mapping[str, Array]

# Factors are few, so that a norm which holds them can be told from another model's.
_STEPS_AN_OCTAVE, _MOST_OCTAVES = 4, 4


def nearest_factors(octaves: Array) -> Array:
    """Gives factors with about these logarithms, less their median."""
    centred = np.clip(octaves - np.sort(octaves)[len(octaves) // 2], -_MOST_OCTAVES, _MOST_OCTAVES)
    factors: Array = 2 ** (np.rint(centred * _STEPS_AN_OCTAVE) / _STEPS_AN_OCTAVE)
    return factors


@dataclass(frozen=True, eq=False)
class Junction:
    """Channels, with the tensor that makes them and every tensor that takes them."""

    # A norm's weight or a matrix, whose last elements or rows make the channels.
    maker: str
    takers: list[str]
    # The channel in each of the takers' columns.
    channels: Array
    # A channel grows with this power of what makes it.
    power: int = 1

    @property
    def count(self) -> int:
        return int(self.channels.max()) + 1


def _first_takers(branch: Branch) -> list[str]:
    """Names all that takes a branch's input, be it swept or not."""
    match block := branch.block:
        case Experts(latent=0):
            own = _first_takers(Branch("", block.expert))
            experts = (f"experts.{index}.{name}" for index in range(block.count) for name in own)
            return [*experts, block.router]
        case Experts():
            return ["fc1_latent_proj", block.router]
        case Attention():
            return ["q_proj", "k_proj", "v_proj"]
        case Mlp():
            return ["input_linear", "gate_proj", "up_proj", "output_gate"]
    return [f"in_proj{part}" for part in ("", "_qkvz", "_ba", "_qkv", "_z", "_b", "_a")]


def _within(branch: Branch) -> Junction | None:
    """Gives the junction before a branch's last matrix. SiLU lets no factor into Mamba's."""
    match block := branch.block:
        case Mamba2() if block.norm:
            return Junction("norm", ["out_proj"], np.arange(block.inner))
        case GatedDelta():
            in_a_head = np.arange(block.inner // block.heads)
            return Junction("norm", ["out_proj"], np.tile(in_a_head, block.heads))
        case Attention():
            values = np.arange(block.kv_heads * block.head_width).reshape(block.kv_heads, -1)
            shared = values.repeat(block.heads // block.kv_heads, 0).ravel()
            return Junction("v_proj", ["o_proj"], shared)
        case Mlp():
            maker = "input_linear" if block.form == "stacked" else "up_proj"
            power = 2 if block.form == "squared_relu" else 1
            return Junction(maker, [block.down], np.arange(block.hidden), power)
    return None


def _of_sublayer(model: Architecture, layer: str, sublayer: Sublayer) -> Iterator[Junction]:
    names = (f"{layer}.{b.name}.{k}.weight" for b in sublayer.branches for k in _first_takers(b))
    takers = [name for name in names if name in model.tensors]
    yield Junction(f"{layer}.{sublayer.norm}.weight", takers, np.arange(model.width))
    for branch in sublayer.branches:
        prefix, found = f"{layer}.{branch.name}", _within(branch)
        if found and f"{prefix}.{found.maker}.bias" not in model.tensors:
            takers = [f"{prefix}.{name}.weight" for name in found.takers]
            yield replace(found, maker=f"{prefix}.{found.maker}.weight", takers=takers)


def junctions(model: Architecture) -> list[Junction]:
    """The head has none, since the embedding or a draft layer may share it."""
    return [
        junction
        for index, layer in enumerate(model.layers)
        for sublayer in layer
        for junction in _of_sublayer(model, model.layer_name(index), sublayer)
    ]


def column_factors(model: Architecture, factors: Factors) -> dict[str, Array]:
    """Gives what multiplies the columns of each tensor that takes these channels."""
    columns: dict[str, Array] = {}
    for junction in junctions(model):
        if junction.maker in factors:
            by_column = factors[junction.maker][junction.channels].astype(np.float32)
            columns |= dict.fromkeys(junction.takers, by_column)
    return columns


def rescaled(master: Master, factors: Factors) -> Master:
    tensors = dict(master.tensors)
    for junction in junctions(master.architecture):
        if (maker := junction.maker) in factors:
            unchanged = np.ones(master.spec(maker).shape[0] - junction.count)
            inverses = factors[maker] ** (-1 / junction.power)
            tensors[maker] = tensors[maker].scaled(np.append(unchanged, inverses))
    for name, by_column in column_factors(master.architecture, factors).items():
        tensors[name] = tensors[name].with_scaled_columns(by_column)
    return replace(master, tensors=tensors)
