"""What the blocks share: the state that they carry, and their projections and convolution."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from dtypesweep.backends.operators import Operators, Tensor
from dtypesweep.models.mounted import MountedBlock
from dtypesweep.spec.architecture import Architecture


@dataclass(frozen=True)
class LayerState:
    """What a layer carries from one token to the next."""

    conv: Tensor
    scan: Tensor
    sequences: int

    @classmethod
    def empty(cls, ops: Operators, architecture: Architecture, sequences: int) -> "LayerState":
        conv = ops.empty(sequences * (architecture.taps - 1), architecture.conv_channels)
        return cls(conv, ops.empty(sequences * architecture.inner, architecture.states), sequences)

    def reset(self, ops: Operators) -> None:
        ops.zero(self.conv)
        ops.zero(self.scan)


def split_columns(tensor: Tensor, *widths: int) -> list[Tensor]:
    return [tensor[:, start:stop] for start, stop in pairwise([0, *accumulate(widths)])]


def project(ops: Operators, x: Tensor, weights: MountedBlock, name: str, outputs: int) -> Tensor:
    out, bias = ops.empty(x.shape[0], outputs), weights.tensors.get(f"mixer.{name}.bias")
    ops.linear(x, weights.matrices[f"mixer.{name}.weight"], out, bias)
    return out


def convolve(ops: Operators, x: Tensor, weights: MountedBlock, state: LayerState) -> Tensor:
    out = ops.empty(*x.shape)
    taps, bias = weights.tensors["mixer.conv1d.weight"], weights.tensors.get("mixer.conv1d.bias")
    ops.conv(x, taps, bias, state.conv, out, state.sequences)
    return out
