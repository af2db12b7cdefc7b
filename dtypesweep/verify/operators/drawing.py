"""What a backend draws at random: tokens from logits, and a preset's weights."""

import numpy as np
from numpy.random import Generator

from dtypesweep.backends.operators import ALL
from dtypesweep.reference import calibration as reference
from dtypesweep.spec.master import MasterTensor
from dtypesweep.spec.seeded import Numbers
from dtypesweep.verify.case import Arrays, Case, cases_of, normal
from dtypesweep.verify.operator import Operator, Skipped
from dtypesweep.verify.outputs import GuardedMemory, Output


def _make_tokens(case: Case, random: Generator) -> Arrays:
    rows, vocabulary = case.take("rows vocabulary")
    logits = normal(random, rows, vocabulary) + 500 * normal(random, rows, 1)
    barred = np.full((rows, 3), -1, np.int32)
    # A barred token must not count even as the peak.
    barred[::2, 1], logits[::2, 1] = 1, 9000
    wanted = random.integers(2, vocabulary, rows)
    wanted[:2] = 0, vocabulary - 1
    # Each number lies in the middle of its token's share, where no rounding can move it out.
    ends = np.pad(reference.cumulative_probabilities(logits, barred), ((0, 0), (1, 0)))
    uniform = np.take_along_axis(ends, wanted[:, None] + np.arange(2), 1).mean(1, keepdims=True)
    logits[-1, -1], logits[-2, 0] = np.nan, np.inf
    return {"logits": logits, "barred": barred, "uniform": uniform.astype(np.float32)}


def _run_tokens(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    logits, barred, uniform = arrays["logits"], arrays["barred"], arrays["uniform"]
    if barred.max() >= logits.shape[1] or not len(logits) == len(barred) == len(uniform):
        raise ValueError("the barred tokens do not fit the logits")
    expected = reference.draw_tokens(logits, barred, uniform)
    inputs = memory.state(logits), memory.backend.upload(barred), memory.input(uniform)
    return [Output("tokens", memory.backend.calibration.draw_tokens(*inputs), expected, exact=True)]


def _make_weights(case: Case, random: Generator) -> Arrays:
    return {"seed": random.integers(1 << 62, size=1)}


def _derived(tensor: MasterTensor, arrays: Arrays) -> MasterTensor:
    random, (rows, columns) = np.random.default_rng(arrays["seed"]), tensor.shape
    tensor = tensor.reordered(random.permutation(rows if rows > 1 else columns))
    tensor = tensor.with_columns(random.permutation(columns))
    return tensor.scaled(normal(random, rows if rows > 1 else columns))


def _run_weights(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    """The reference is NumPy's Philox, which the host draws from."""
    backend, shape = memory.backend, (*case.take("rows columns"),)
    if not backend.makes_weights:
        raise Skipped("this backend has the host draw them, which would be compared with itself")
    distribution = Numbers.normal if case.sizes["normal"] else Numbers.uniform
    numbers = distribution(int(arrays["seed"][0]), "check", 0.3)
    hosts = MasterTensor.drawn("weights", shape, numbers, keep=False)
    # Whatever the backend leaves to the host then comes out as zeros.
    ours = MasterTensor.of("weights", np.zeros(shape))
    ours.origin = numbers
    if case.sizes.get("derived"):
        hosts, ours = (_derived(tensor, arrays) for tensor in (hosts, ours))
    expected, drawn = hosts.read(), backend.read(backend.calibration.fetch(ours, ALL))
    extremes = np.array(ours.extremes), np.array(hosts.extremes)
    return [
        Output("weights", drawn, expected, exact=True),
        Output("extremes", *extremes, exact=True),
    ]


TOKENS = Operator(
    name="sample",
    make=_make_tokens,
    run=_run_tokens,
    cases=cases_of("sample", "rows vocabulary", (5, 3), (9, 256), (21, 1031)),
    shapes=["draw_tokens"],
)
WEIGHTS = Operator(
    name="preset",
    make=_make_weights,
    run=_run_weights,
    cases=cases_of(
        "preset",
        "rows columns normal derived",
        (1, 1, False),
        (67, 131, False),
        (67, 131, True),
        (1, 37, True, True),
        (67, 131, True, True),
    ),
    shapes=["make_weights"],
    is_compiled=False,
)
