"""Causal attention, and its cache."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.random import Generator

from dtypesweep.arrays import Array
from dtypesweep.backends.operators import ALL, Attend, Tensor
from dtypesweep.backends.shapes import AttentionShape, Shape
from dtypesweep.parallel import spans
from dtypesweep.reference import operators as reference
from dtypesweep.reference.operators import SOFTMAX_TOLERANCE
from dtypesweep.verify.case import EXTREME, Arrays, Case, cases_of, normal
from dtypesweep.verify.operator import Operator, verified
from dtypesweep.verify.outputs import GuardedMemory, Output
from dtypesweep.verify.sampler import TOKEN_SAMPLE, Sampler

_QUERIES_AT_ONCE = 64


def verify(sample: Sampler, attend: Attend[Tensor], out: Tensor) -> Iterator[Output]:
    length, width, window = attend.length, attend.head_width, attend.window
    past = min(int(sample.read(attend.past)[0, 0]), window - length)
    times = np.r_[tuple(sample.runs(length, TOKEN_SAMPLE))]
    heads = [*product(range(attend.sequences), range(attend.kv_heads))]
    checks: list[tuple[str, Tensor, Array | slice, Array]] = []
    for sequence, head in heads if sample.whole else {heads[0], heads[-1]}:
        rows = slice(sequence * length, (sequence + 1) * length)
        columns = slice(head * width, (head + 1) * width)
        query_columns = slice(columns.start * attend.group, columns.stop * attend.group)
        cached, whose = [], f"sequence {sequence}, KV head {head}"
        caches = ("keys", attend.keys, attend.k), ("values", attend.values, attend.v)
        for name, cache, new in caches:
            used = cache[sequence * window : sequence * window + past + length, columns]
            earlier = sample.read(used, slice(0, past))
            cached.append(np.vstack([earlier, sample.read(new, rows, columns)]))
            checks.append((f"{name} of {whose}", used, ALL, cached[-1]))
        (keys, values), q = cached, sample.read(attend.q, rows, query_columns)
        some_times = (times[span] for span in spans(len(times), _QUERIES_AT_ONCE))
        y = [reference.attention(q[t], keys, values, past + t, attend.scale) for t in some_times]
        checks.append((f"of {whose}", out[rows, query_columns], times, np.vstack(y)))
    sample.backend.attention(attend, out)
    for label, tensor, picked, expected in checks:
        actual = sample.read(tensor)[picked]
        yield Output(label, actual, expected, SOFTMAX_TOLERANCE, exact=picked is ALL)
    yield Output("count", sample.read(attend.past), np.full((1, 1), past + length), exact=True)


def _make(case: Case, random: Generator) -> Arrays:
    sequences, length, past, window, heads, kv_heads, width = case.take(_SIZES)
    arrays = {"q": normal(random, sequences * length, heads * width)}
    arrays["q"] *= EXTREME if "extreme" in case.sizes else 2
    for new, cached in ("k", "keys"), ("v", "values"):
        arrays[new] = normal(random, sequences * length, kv_heads * width)
        cache = normal(random, sequences, window, kv_heads * width)
        cache[:, past:] = np.nan
        arrays[cached] = cache.reshape(sequences * window, -1)
    return arrays | {"past": np.full((1, 1), past, np.float32)}


def _arguments(memory: GuardedMemory, case: Case, arrays: Arrays) -> tuple[object, ...]:
    q, k, v = (memory.input(arrays[name]) for name in "qkv")
    keys, values, past = (memory.state(arrays[name]) for name in ("keys", "values", "past"))
    sequences, width = case.take("sequences head_width")
    attend = Attend(q, k, v, keys, values, past, sequences, width, width**-0.5)
    return attend, memory.output(*q.shape)


def _shapes(case: Case) -> list[Shape]:
    length, heads, kv_heads, width = case.take("length heads kv_heads head_width")
    return [AttentionShape(width, length * heads // kv_heads)]


_SIZES = "sequences length past window heads kv_heads head_width"
_CASES = cases_of(
    "attention",
    f"{_SIZES} extreme",
    # Each side of the kernel's 16 or 64 queries, and of its 64 keys.
    *((2, length, 0, length, 2, 2, 10) for length in (1, 16, 17, 63, 64, 65, 131)),
    *((2, 1, past, 70, 6, 2, 64) for past in (0, 63, 64, 70)),
    (2, 23, 41, 65, 6, 2, 64),
    # Long enough for blocks to share the keys.
    (1, 1, 700, 1024, 5, 1, 128),
    (1, 30, 111, 300, 5, 1, 128),
    (1, 19, 3, 22, 1, 1, 256),
    (1, 70, 9, 200, 2, 1, 10, True),
    (1, 1, 32767, 32768, 1, 1, 10),
)
OPERATOR = Operator(
    name="attention",
    verifiers={"attention": ("attention", verify)},
    make=_make,
    run=verified(verify, _arguments),
    cases=_CASES,
    shapes=[AttentionShape(width, queries) for width in (64, 128) for queries in (1, 2048)],
    case_shapes=_shapes,
)
