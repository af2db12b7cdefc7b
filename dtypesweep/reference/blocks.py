"""Whole blocks in float64, for one sequence x [T, D] from zero state.

Weights are named as within a layer. D is the width, I the inner width, N the states, R Δ's rank.
"""

from collections.abc import Mapping

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.reference.operators import (
    conv,
    linear,
    recurrence,
    rmsnorm,
    silu,
    skip_and_gate,
    softplus,
    step_sizes,
)
from dtypesweep.spec.architecture import Architecture

Weights = Mapping[str, Array]


def smoke(x: Array, w: Weights) -> Array:
    u, delta = np.split(linear(x, w["mixer.in_proj.weight"]), 2, axis=1)
    ones, h = np.ones((len(x), 1)), np.zeros((u.shape[1], 1))
    y, _ = recurrence(u, softplus(delta), w["mixer.A_log"], ones, ones, h)
    return linear(skip_and_gate(y, u, w["mixer.D"], None), w["mixer.out_proj.weight"])


def _conv(x: Array, w: Weights, architecture: Architecture) -> Array:
    past = np.zeros((architecture.taps - 1, x.shape[1]))
    return conv(x, w["mixer.conv1d.weight"], w.get("mixer.conv1d.bias"), past)[0]


def _mamba(projected: Array, w: Weights, architecture: Architecture) -> Array:
    """Follows arXiv 2312.00752. FalconMamba also normalises δ, B and C."""
    u, z = np.split(projected, 2, axis=1)  # [T, I] each
    u = _conv(u, w, architecture)
    selection = linear(u, w["mixer.x_proj.weight"])
    delta, b, c = np.split(
        selection, [architecture.rank, architecture.rank + architecture.states], axis=1
    )
    if architecture.family == "falcon_mamba":
        delta, b, c = (rmsnorm(part, None, architecture.mixer_epsilon) for part in (delta, b, c))
    step = softplus(linear(delta, w["mixer.dt_proj.weight"], w["mixer.dt_proj.bias"]))  # [T, I]
    y, _ = recurrence(
        u, step, w["mixer.A_log"], b, c, np.zeros((architecture.inner, architecture.states))
    )
    return skip_and_gate(y, u, w["mixer.D"], z)


def _mamba2(projected: Array, w: Weights, architecture: Architecture) -> Array:
    """Follows arXiv 2405.21060."""
    z, ubc, delta = np.split(projected, [architecture.inner, -architecture.heads], axis=1)
    u, b, c = np.split(
        _conv(ubc, w, architecture),
        [architecture.inner, -architecture.groups * architecture.states],
        axis=1,
    )
    step = step_sizes(delta, w["mixer.dt_bias"], architecture.delta_limit)  # [T, heads]
    a_log = w["mixer.A_log"].reshape(-1, 1)
    y, _ = recurrence(u, step, a_log, b, c, np.zeros((architecture.inner, architecture.states)))
    y = skip_and_gate(y, u, w["mixer.D"], None)
    if architecture.norm_before_gate:
        return rmsnorm(y, w["mixer.norm.weight"], architecture.epsilon, architecture.groups) * silu(
            z
        )
    return rmsnorm(y * silu(z), w["mixer.norm.weight"], architecture.epsilon, architecture.groups)


def layer(x: Array, w: Weights, architecture: Architecture) -> Array:
    normed = rmsnorm(x, w["norm.weight"], architecture.epsilon)
    projected = linear(normed, w["mixer.in_proj.weight"], w.get("mixer.in_proj.bias"))
    y = (_mamba2 if architecture.family == "mamba2" else _mamba)(projected, w, architecture)
    return linear(y, w["mixer.out_proj.weight"], w.get("mixer.out_proj.bias"), residual=x)
