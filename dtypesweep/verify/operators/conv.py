"""The causal convolution."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from dtypesweep.arrays import Array
from dtypesweep.backends.operators import ALL, Tensor
from dtypesweep.backends.shapes import ConvShape
from dtypesweep.verify.case import (
    EXTREME,
    FAINT,
    LENGTHS,
    PAST_A_GRID_SIDE,
    Arrays,
    Case,
    cases_of,
    normal,
)
from dtypesweep.verify.expected import conv_reference
from dtypesweep.verify.operator import Operator, verified
from dtypesweep.verify.outputs import GuardedMemory, Output
from dtypesweep.verify.sampler import CHANNEL_SAMPLE, Sampler


def verify(
    sample: Sampler,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    out: Tensor,
    sequences: int,
) -> Iterator[Output]:
    def expected(run: slice) -> tuple[Array, Array]:
        operands = sample.read(x, ALL, run), sample.read(weight, run), sample.optional(bias, run)
        return conv_reference(*operands, sample.read(state, ALL, run), sequences)

    checks = [(run, *expected(run)) for run in sample.runs(x.shape[1], CHANNEL_SAMPLE)]
    sample.backend.conv(x, weight, bias, state, out, sequences)
    for run, outputs, past in checks:
        yield Output("out", sample.read(out, ALL, run), outputs)
        yield Output("state", sample.read(state, ALL, run), past)


def _make(case: Case, random: Generator) -> Arrays:
    sequences, length, channels, taps = case.take("sequences length channels taps")
    arrays = {
        "x": normal(random, sequences * length, channels),
        "weight": normal(random, channels, taps),
        "state": normal(random, sequences * (taps - 1), channels),
    }
    if "extreme" in case.sizes:
        return arrays | {"bias": np.sign(normal(random, 1, channels)) * EXTREME}
    if "faint" in case.sizes:
        return arrays | {"bias": normal(random, 1, channels) + FAINT}
    return arrays | ({"bias": normal(random, 1, channels)} if length % 2 else {})


def _arguments(memory: GuardedMemory, case: Case, arrays: Arrays) -> tuple[object, ...]:
    inputs = (memory.optional_input(arrays.get(name)) for name in ("x", "weight", "bias"))
    state, out = memory.state(arrays["state"]), memory.output(*arrays["x"].shape)
    return *inputs, state, out, case.sizes["sequences"]


_CASES = cases_of(
    "conv",
    "sequences length channels taps extreme",
    *((2, length, 33, 4) for length in LENGTHS),
    *((2, 19, channels, taps) for channels, taps in ((31, 1), (63, 2), (65, 19))),
    (2, 9, 65, 4, True),
    (1, 2, PAST_A_GRID_SIDE, 4),
    (PAST_A_GRID_SIDE, 1, 1, 4),
) + cases_of("conv", "sequences length channels taps faint", (2, 9, 65, 4, True))
OPERATOR = Operator(
    name="conv",
    verifiers={"conv": ("convolution", verify)},
    make=_make,
    run=verified(verify, _arguments),
    cases=_CASES,
    shapes=[ConvShape(taps=4, length=length) for length in (1, 2)],
    case_shapes=lambda case: [ConvShape(*case.take("taps length"))],
)
