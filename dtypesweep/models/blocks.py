"""The smoke block, and one layer of Mamba, FalconMamba or Mamba-2."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.operators import Operators, Scan
from dtypesweep.models.weights import Block, MountedWeights
from dtypesweep.weights.architecture import Architecture

Ops = Operators[Any, Any]


@dataclass(frozen=True)
class LayerState:
    """What a layer carries from one token to the next."""

    conv: Any
    scan: Any
    sequences: int

    @classmethod
    def empty(cls, ops: Ops, size: Architecture, sequences: int) -> "LayerState":
        conv = ops.empty(sequences * (size.taps - 1), size.conv_channels)
        return cls(conv, ops.empty(sequences * size.inner, size.states), sequences)

    def reset(self, ops: Ops) -> None:
        ops.zero(self.conv)
        ops.zero(self.scan)


def _columns(tensor: Any, *widths: int) -> list[Any]:
    return [tensor[:, start:stop] for start, stop in pairwise([0, *accumulate(widths)])]


def _project(ops: Ops, x: Any, w: Block, name: str, outputs: int) -> Any:
    out = ops.empty(x.shape[0], outputs)
    ops.linear(x, w[f"mixer.{name}.weight"], out, w.get(f"mixer.{name}.bias"))
    return out


def _convolve(ops: Ops, x: Any, w: Block, state: LayerState) -> Any:
    out = ops.empty(*x.shape)
    weight, bias = w["mixer.conv1d.weight"], w.get("mixer.conv1d.bias")
    ops.conv(x, weight, bias, state.conv, out, state.sequences)
    return out


def _mamba(ops: Ops, size: Architecture, w: Block, projected: Any, state: LayerState) -> Any:
    u, gate = _columns(projected, size.inner, size.inner)
    u = _convolve(ops, u, w, state)
    widths = size.rank, size.states, size.states
    delta, b, c = _columns(_project(ops, u, w, "x_proj", sum(widths)), *widths)
    if size.family == "falcon_mamba":
        for part in delta, b, c:
            ops.rmsnorm(part, None, part, size.mixer_epsilon)
    delta = _project(ops, delta, w, "dt_proj", size.inner)
    y = ops.empty(*u.shape)
    ops.scan(Scan(u, delta, w["mixer.A_log"], b, c, state.scan, w["mixer.D"], gate=gate), y)
    return y


def _mamba2(ops: Ops, size: Architecture, w: Block, projected: Any, state: LayerState) -> Any:
    gate, ubc, delta = _columns(projected, size.inner, size.conv_channels, size.heads)
    mixer_width = size.groups * size.states
    u, b, c = _columns(_convolve(ops, ubc, w, state), size.inner, mixer_width, mixer_width)
    a_log, skip, bias = w["mixer.A_log"], w["mixer.D"], w["mixer.dt_bias"]
    y = ops.empty(*u.shape)
    before_norm, after_norm = (None, gate) if size.norm_before_gate else (gate, None)
    ops.scan(Scan(u, delta, a_log, b, c, state.scan, skip, bias, before_norm, size.delta_limit), y)
    ops.rmsnorm(y, w["mixer.norm.weight"], y, size.epsilon, size.groups, after_norm)
    return y


def layer(ops: Ops, size: Architecture, w: Block, x: Any, state: LayerState) -> None:
    """x += mixer(rmsnorm(x)), in place."""
    normed = ops.empty(*x.shape)
    ops.rmsnorm(x, w["norm.weight"], normed, size.epsilon)
    projected = _project(ops, normed, w, "in_proj", size.projected)
    y = (_mamba2 if size.family == "mamba2" else _mamba)(ops, size, w, projected, state)
    ops.linear(y, w["mixer.out_proj.weight"], x, w.get("mixer.out_proj.bias"), residual=x)


def smoke(weights: MountedWeights, x: Array) -> Array:
    """[batch, tokens, width] to the same: Mamba's scan with one state, B = C = 1 and no gate."""
    backend, master = weights.backend, weights.model.master
    (batch, length, width), inner = x.shape, master.architecture.inner
    with weights.block(master.layer(0)) as w:
        inputs = backend.upload(x.reshape(-1, width))
        u, delta = _columns(_project(backend, inputs, w, "in_proj", 2 * inner), inner, inner)
        ones = backend.upload(np.ones((batch * length, 1), np.float32))
        state, y = backend.empty(batch * inner, 1), backend.empty(*u.shape)
        backend.zero(state)
        backend.scan(Scan(u, delta, w["mixer.A_log"], ones, ones, state, w["mixer.D"]), y)
        return backend.read(_project(backend, y, w, "out_proj", width)).reshape(x.shape)
