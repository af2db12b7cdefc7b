"""The choice of experts."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from dtypesweep.backends.operators import Choices, Tensor
from dtypesweep.reference import operators as reference
from dtypesweep.reference.operators import SOFTMAX_TOLERANCE
from dtypesweep.reference.routing import shares
from dtypesweep.spec.blocks import Routing
from dtypesweep.verify.case import Arrays, Case, cases_of, normal
from dtypesweep.verify.operator import Operator, verified
from dtypesweep.verify.outputs import GuardedMemory, Output
from dtypesweep.verify.sampler import TOKEN_SAMPLE, Sampler


def verify(
    sample: Sampler,
    x: Tensor,
    router: Tensor,
    correction: Tensor | None,
    routing: Routing,
    out: Choices[Tensor],
) -> Iterator[Output]:
    logits = reference.linear(sample.tokens(x), sample.read(router))
    bias = sample.optional(correction)
    expected = shares(logits, bias, routing, None)
    sample.backend.route(x, router, correction, routing, out)
    actual = sample.tokens(out.shares)
    if not np.array_equal(actual != 0, expected != 0):
        expected = shares(logits, bias, routing, actual != 0)
    yield Output("out", actual, expected, SOFTMAX_TOLERANCE, each_row=True)
    # Every share must be listed, and no expert twice, or the later operators would miscount it.
    listed = sample.read(out.experts).view(np.int32).reshape(-1, routing.chosen)
    listed = listed[np.r_[tuple(sample.runs(len(listed), TOKEN_SAMPLE))]]
    counts = (listed[..., None] == np.arange(actual.shape[1])).sum(1)
    yield Output("listed shares", actual * counts, actual, exact=True)
    totals = (counts > 0).sum(1).astype(np.float32)
    yield Output("listed experts", totals, np.full_like(totals, routing.chosen), exact=True)


def _make(case: Case, random: Generator) -> Arrays:
    tokens, width, experts = case.take("tokens width experts")
    arrays = {"x": normal(random, tokens, width), "router": normal(random, experts, width)}
    arrays["router"] *= np.float32(2 * width**-0.5)
    # Ties: between two experts for every token, and among all of them for one token.
    arrays["router"][-1], arrays["x"][0] = arrays["router"][0], 0
    if case.sizes["scoring"] == "sigmoid":
        arrays["correction"] = normal(random, 1, experts) / 4
    return arrays


def _arguments(memory: GuardedMemory, case: Case, arrays: Arrays) -> tuple[object, ...]:
    inputs = (memory.optional_input(arrays.get(name)) for name in ("x", "router", "correction"))
    routing = Routing(**{name: case.sizes[name] for name in _ROUTING.split()}, factor=2.5)
    tokens, experts = len(arrays["x"]), len(arrays["router"])
    out = Choices(memory.output(tokens, experts), memory.output(tokens * routing.chosen, 1))
    return *inputs, routing, out


_ROUTING = "scoring normalised chosen groups kept_groups"
_CASES = cases_of(
    "route",
    f"tokens width experts {_ROUTING}",
    (9, 33, 5, "softmax", False, 2, 1, 1),
    (9, 31, 72, "softmax", True, 10, 1, 1),
    (3, 65, 1, "softmax", True, 1, 1, 1),
    (9, 2688, 128, "sigmoid", True, 6, 1, 1),
    (33, 33, 12, "sigmoid", False, 3, 4, 2),
    (2, 5, 1024, "sigmoid", True, 22, 512, 300),
)
OPERATOR = Operator(
    name="route",
    verifiers={"route": ("routing", verify)},
    make=_make,
    run=verified(verify, _arguments),
    cases=_CASES,
    shapes=["route"],
)
