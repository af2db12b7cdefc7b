"""Rotary positions."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from dtypesweep.backends.operators import Rotary, Tensor
from dtypesweep.reference import operators as reference
from dtypesweep.spec.rope import RopeScaling
from dtypesweep.verify.case import Arrays, Case, cases_of, normal
from dtypesweep.verify.operator import Operator, verified
from dtypesweep.verify.outputs import GuardedMemory, Output
from dtypesweep.verify.sampler import TOKEN_SAMPLE, Sampler


def verify(
    sample: Sampler,
    x: Tensor,
    out: Tensor,
    rotary: Rotary,
    past: Tensor | None = None,
    sequences: int = 1,
) -> Iterator[Output]:
    length, checks = x.shape[0] // sequences, []
    start = rotary.start + (0 if past is None else int(sample.read(past)[0, 0]))
    for sequence in range(sequences)[None if sample.whole else -1 :]:
        for run in sample.runs(length, TOKEN_SAMPLE):
            rows = slice(sequence * length + run.start, sequence * length + run.stop)
            moved = replace(rotary, start=start + run.start)
            checks.append((rows, reference.rotary(sample.read(x, rows), **vars(moved))))
    sample.backend.rotary(x, out, rotary, past, sequences)
    actual = np.vstack([sample.read(out, rows) for rows, _ in checks])
    yield Output("out", actual, np.vstack([expected for _, expected in checks]))


def make(case: Case, random: Generator) -> Arrays:
    tokens, heads, head_width = case.take("tokens heads head_width")
    return {"x": normal(random, tokens, heads * head_width)}


def _arguments(memory: GuardedMemory, case: Case, arrays: Arrays) -> tuple[object, ...]:
    x, rope = arrays["x"], Rotary(*case.take("head_width rotated pairing start"))
    if "factor" in case.sizes:
        factor, context = case.take("factor context")
        rope = replace(rope, scaling=RopeScaling(factor=factor, context=context))
    past = memory.input(np.full((1, 1), case.sizes["past"], "f4")) if "past" in case.sizes else None
    return memory.input(x), memory.output(*x.shape), rope, past, case.sizes.get("sequences", 1)


SIZES = "tokens heads head_width rotated pairing start"
_CASES = cases_of(
    "rotary",
    f"{SIZES} past sequences factor context",
    (5, 3, 64, 64, 64, 0),
    (33, 2, 66, 16, 16, 7),
    (3, 2, 64, 16, 64, 1000003),
    (15, 2, 10, 6, 6, 0, 4099, 3),
    (5, 2, 64, 64, 64, 9000, 0, 1, 8, 512),
    (5, 2, 16, 16, 16, 9000, 0, 1, 4, 0),
)
OPERATOR = Operator(
    name="rotary",
    verifiers={"rotary": ("rotary", verify)},
    make=make,
    run=verified(verify, _arguments),
    cases=_CASES,
    shapes=["rotary"],
)
