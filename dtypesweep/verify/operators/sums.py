"""The sums that measure a model and calibrate it: `score`, the grams and `columns`."""

from dataclasses import replace

import ml_dtypes
import numpy as np
from numpy.random import Generator

from dtypesweep.backends.calibration import Batch
from dtypesweep.backends.operators import PROBES
from dtypesweep.backends.shapes import CoarseGramShape
from dtypesweep.reference import calibration as reference_calibration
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
    (tokens, rows, columns), count = case.take("tokens rows columns"), case.sizes.get("batch", 1)
    shapes = {"left": (tokens, rows), "right": (tokens, columns), "sum": (rows, columns)}
    return {name: normal(random, count * size, width) for name, (size, width) in shapes.items()}


def _run_gram(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    count, factor = case.sizes.get("batch", 1), case.sizes.get("factor", 1)
    names = "left", "left" if case.sizes.get("symmetric") else "right"
    members = zip(*(np.split(arrays[name], count) for name in (*names, "sum")), strict=True)
    expected = [reference.linear(a.T, factor * b.T, residual=total) for a, b, total in members]
    inputs = {name: Batch(memory.input(arrays[name]), count) for name in names}
    out = Batch(memory.state(arrays["sum"]), count)
    memory.backend.calibration.gram(inputs[names[0]], inputs[names[1]], out, factor)
    return [Output("out", memory.backend.read(out.whole), np.vstack(expected))]


def _run_coarse_gram(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    backend, is_symmetric = memory.backend, case.sizes.get("symmetric")
    names = "left", "left" if is_symmetric else "right"
    total = arrays["sum"] + arrays["sum"].T if is_symmetric else arrays["sum"]
    rounding = ml_dtypes.bfloat16 if backend.kernels == "matrix" else np.float32
    left, right = (arrays[name].astype(rounding).astype(np.float32) for name in names)
    expected = reference.linear(left.T, right.T, residual=total)
    inputs, out = {name: memory.input(arrays[name]) for name in names}, memory.state(total)
    backend.calibration.coarse_gram(inputs[names[0]], inputs[names[1]], out)
    return [Output("out", backend.read(out), expected)]


def _make_columns(case: Case, random: Generator) -> Arrays:
    x, other = normal(random, 2, *case.take("tokens columns"))
    # Float32 could not hold these squares.
    x[:, 0] *= 1e30
    return {"x": x, "other": other} if case.sizes["gaps"] else {"x": x}


def _run_columns(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    expected = reference_calibration.column_sums(arrays["x"], arrays.get("other"))
    inputs = memory.input(arrays["x"]), memory.optional_input(arrays.get("other"))
    sums = memory.backend.calibration.column_sums(*inputs)
    return [
        Output("squares and peaks", sums.reshape(-1, 1), expected.reshape(-1, 1), each_row=True)
    ]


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
    cases=cases_of(
        "gram",
        "tokens rows columns batch factor symmetric",
        (1, 1, 1),
        (37, 65, 130),
        (2049, 31, 33),
        (7, 259, 17, 3, -1),
        (131, 270, 270, 2, -1, True),
    ),
    shapes=["gram"],
)
COARSE_GRAM = Operator(
    name="coarse_gram",
    make=_make_gram,
    run=_run_coarse_gram,
    cases=[
        replace(case, kernels=kernels)
        for kernels in ("portable", "matrix")
        for case in cases_of(
            "coarse_gram",
            "tokens rows columns symmetric",
            (1, 1, 1),
            (37, 65, 130),
            (1025, 131, 33),
            (70, 270, 270, True),
        )
    ],
    shapes=["gram", CoarseGramShape("matrix")],
)
COLUMNS = Operator(
    name="columns",
    make=_make_columns,
    run=_run_columns,
    cases=cases_of(
        "columns", "tokens columns gaps", (1, 1, False), (67, 131, False), (35, 70, True)
    ),
    shapes=["column_sums"],
)
