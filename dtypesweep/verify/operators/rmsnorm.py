"""The RMS norm."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from dtypesweep.backends.operators import Tensor
from dtypesweep.reference import operators as reference
from dtypesweep.verify.case import PAST_A_GRID_SIDE, Arrays, Case, cases_of, normal
from dtypesweep.verify.operator import Operator, verified
from dtypesweep.verify.outputs import GuardedMemory, Output
from dtypesweep.verify.sampler import Sampler

_EPSILON = 1e-5


def verify(
    sample: Sampler,
    x: Tensor,
    weight: Tensor | None,
    out: Tensor,
    epsilon: float,
    groups: int = 1,
    gate: Tensor | None = None,
) -> Iterator[Output]:
    gates = sample.optional_tokens(gate)
    expected = reference.rmsnorm(sample.tokens(x), sample.optional(weight), epsilon, groups, gates)
    sample.backend.rmsnorm(x, weight, out, epsilon, groups, gate)
    yield Output("out", sample.tokens(out), expected)


def _make(case: Case, random: Generator) -> Arrays:
    tokens, width, groups, weighted = case.take("tokens width groups weighted")
    x = normal(random, tokens, width)
    x[:, : width // groups] *= 100
    x[0] *= np.float32(1e-4)  # where epsilon counts
    arrays = {"x": x} | ({"weight": normal(random, 1, width)} if weighted else {})
    return arrays | ({"gate": normal(random, tokens, width)} if "gated" in case.sizes else {})


def _arguments(memory: GuardedMemory, case: Case, arrays: Arrays) -> tuple[object, ...]:
    weight, gate = (memory.optional_input(arrays.get(name)) for name in ("weight", "gate"))
    x, out = memory.input(arrays["x"]), memory.output(*arrays["x"].shape)
    return x, weight, out, _EPSILON, case.sizes["groups"], gate


_CASES = cases_of(
    "rmsnorm",
    "tokens width groups weighted gated",
    *((3, width, 1, True) for width in (1, 31, 33, 63, 65, 2561)),
    (5, 16, 1, False),
    (5, 130, 2, True),
    (5, 130, 2, True, True),
    (PAST_A_GRID_SIDE, 2, 1, True),
)
OPERATOR = Operator(
    name="rmsnorm",
    verifiers={"rmsnorm": ("rmsnorm", verify)},
    make=_make,
    run=verified(verify, _arguments),
    cases=_CASES,
    shapes=["rmsnorm"],
)
