"""The sums that measure a model and calibrate it: `score` and `gram`."""

import numpy as np
from numpy.random import Generator

from dtypesweep.backends.operators import PROBES
from dtypesweep.reference import operators as reference
from dtypesweep.verify.case import Arrays, Case, cases_of, normal
from dtypesweep.verify.operator import Operator
from dtypesweep.verify.outputs import GuardedMemory, Output


def _make_score(case: Case, random: Generator) -> Arrays:
    tokens, vocabulary = case.take("tokens vocabulary")
    master = normal(random, tokens, vocabulary) * 30
    logits = master + normal(random, tokens, vocabulary)
    logits[0] = master[0, ::-1]
    # The first of equal peaks wins, whether they fall to one thread or to two.
    logits[-1, 9] = logits[-1, 3::128] = master[-1, [3, 17]] = 900
    targets = random.integers(0, vocabulary, (tokens, 1), np.int32)
    return {"logits": logits, "master": master, "targets": targets}


def _run_score(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    if arrays["targets"].min() < 0:
        raise ValueError("a target is outside the vocabulary")
    logits, master, targets = arrays["logits"], arrays["master"], arrays["targets"]
    expected = reference.score(logits, master, targets, PROBES)
    inputs = memory.input(logits), memory.input(master), memory.backend.upload(targets)
    scores = memory.backend.score(*inputs)
    return [Output(name, scores[name], values, 1e-9) for name, values in expected.items()]


def _make_gram(case: Case, random: Generator) -> Arrays:
    tokens, rows, columns = case.take("tokens rows columns")
    shapes = {"left": (tokens, rows), "right": (tokens, columns), "sum": (rows, columns)}
    return {name: normal(random, *shape) for name, shape in shapes.items()}


def _run_gram(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    expected = reference.linear(arrays["left"].T, arrays["right"].T, residual=arrays["sum"])
    out = memory.state(arrays["sum"])
    memory.backend.gram(memory.input(arrays["left"]), memory.input(arrays["right"]), out)
    return [Output("out", memory.backend.read(out), expected)]


SCORE = Operator(
    name="score",
    make=_make_score,
    run=_run_score,
    cases=cases_of("score", "tokens vocabulary", (3, 31), (2, 65), (5, 1031)),
    shapes=["score"],
)
GRAM = Operator(
    name="gram",
    make=_make_gram,
    run=_run_gram,
    cases=cases_of("gram", "tokens rows columns", (1, 1, 1), (37, 65, 130), (2049, 31, 33)),
    shapes=["gram"],
    is_compiled=False,
)
