"""Checks of the operators that have no swept weights."""

from collections.abc import Iterator
from dataclasses import astuple, replace

import numpy as np
from numpy.random import Generator

from dtypesweep.backends.operators import PROBES, Rotary, Scan
from dtypesweep.backends.shapes import ConvShape, ScanShape, Shape
from dtypesweep.commands.check.case import (
    PAST_A_GRID_SIDE,
    Arrays,
    Case,
    GuardedMemory,
    Op,
    Output,
    normal,
)
from dtypesweep.reference import operators as reference
from dtypesweep.reference.operators import SCAN_TOLERANCE
from dtypesweep.verify.expected import conv_reference, scan_reference

# Each side of the kernels' spans of 4, 16 and 32 tokens.
_LENGTHS = (*range(1, 10), 15, 16, 17, 31, 32, 33, 65)
_EPSILON = 1e-5
_EXTREME = 100
# Softplus and SiLU are tiny here, and their errors show only when nothing larger is beside them.
_FAINT = -16


def _cases(op: str, names: str, *rows: tuple[int, ...]) -> Iterator[Case]:
    for row in rows:
        yield Case(op, dict(zip(names.split(), row, strict=False)))


def cases() -> Iterator[Case]:
    yield from _cases(
        "rmsnorm",
        "tokens width groups weighted gated",
        *((3, width, 1, True) for width in (1, 31, 33, 63, 65, 2561)),
        (5, 16, 1, False),
        (5, 130, 2, True),
        (5, 130, 2, True, True),
        (PAST_A_GRID_SIDE, 2, 1, True),
    )
    yield from _cases(
        "conv",
        "sequences length channels taps extreme",
        *((2, length, 33, 4) for length in _LENGTHS),
        *((2, 19, channels, taps) for channels, taps in ((31, 1), (63, 2), (65, 19))),
        (2, 9, 65, 4, True),
        (1, 2, PAST_A_GRID_SIDE, 4),
        (PAST_A_GRID_SIDE, 1, 1, 4),
    )
    yield from _cases("conv", "sequences length channels taps faint", (2, 9, 65, 4, True))
    yield from _cases(
        "scan",
        "sequences length channels heads groups states mamba2 extreme",
        *((2, length, 33, 33, 1, 16, False) for length in _LENGTHS),
        *((2, length, 20, 4, 2, 128, True) for length in (1, 2, 15, 16, 17, 33)),
        *((2, 9, width, width, 1, n, False) for width, n in ((31, 1), (63, 5), (65, 200))),
        (3, 33, 72, 6, 3, 16, True),
        (1, 9, 65, 65, 1, 16, False, True),
        (1, 2, PAST_A_GRID_SIDE, PAST_A_GRID_SIDE, 1, 1, False),
        (PAST_A_GRID_SIDE, 1, 1, 1, 1, 1, False),
    )
    sizes = "sequences length channels heads groups states mamba2 faint"
    yield from _cases("scan", sizes, (1, 9, 65, 65, 1, 16, False, True))
    turn = "tokens heads head_width rotated pairing start"
    yield from _cases(
        "rotary", turn, (5, 3, 64, 64, 64, 0), (33, 2, 66, 16, 16, 7), (3, 2, 64, 16, 64, 1000003)
    )
    yield from _cases("score", "tokens vocabulary", (3, 31), (2, 65), (5, 1031))
    yield from _cases("gram", "tokens rows columns", (1, 1, 1), (37, 65, 130), (2049, 31, 33))
    yield from _cases("graph", f"{turn} new_start", (5, 3, 64, 32, 64, 3, 41))
    yield from _cases("vendor", "tokens rows columns", (64, 48, 32))


def make_rmsnorm(case: Case, random: Generator) -> Arrays:
    tokens, width, groups, weighted = case.take("tokens width groups weighted")
    x = normal(random, tokens, width)
    x[:, : width // groups] *= 100
    x[0] *= np.float32(1e-4)  # where epsilon counts
    arrays = {"x": x} | ({"weight": normal(random, 1, width)} if weighted else {})
    return arrays | ({"gate": normal(random, tokens, width)} if "gated" in case.sizes else {})


def run_rmsnorm(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    x, weight, groups = arrays["x"], arrays.get("weight"), case.sizes["groups"]
    gate = arrays.get("gate")
    expected, out = reference.rmsnorm(x, weight, _EPSILON, groups, gate), memory.output(*x.shape)
    memory.backend.rmsnorm(
        memory.input(x),
        memory.optional_input(weight),
        out,
        _EPSILON,
        groups,
        memory.optional_input(gate),
    )
    return [Output("out", memory.backend.read(out), expected)]


def make_conv(case: Case, random: Generator) -> Arrays:
    sequences, length, channels, taps = case.take("sequences length channels taps")
    arrays = {
        "x": normal(random, sequences * length, channels),
        "weight": normal(random, channels, taps),
        "state": normal(random, sequences * (taps - 1), channels),
    }
    if "extreme" in case.sizes:
        return arrays | {"bias": np.sign(normal(random, 1, channels)) * _EXTREME}
    if "faint" in case.sizes:
        return arrays | {"bias": normal(random, 1, channels) + _FAINT}
    return arrays | ({"bias": normal(random, 1, channels)} if length % 2 else {})


def run_conv(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    sequences = case.sizes["sequences"]
    expected, past = conv_reference(
        arrays["x"], arrays["weight"], arrays.get("bias"), arrays["state"], sequences
    )
    state, out = memory.state(arrays["state"]), memory.output(*expected.shape)
    x, weight = memory.input(arrays["x"]), memory.input(arrays["weight"])
    bias = memory.optional_input(arrays.get("bias"))
    memory.backend.conv(x, weight, bias, state, out, sequences)
    read = memory.backend.read
    return [Output("out", read(out), expected), Output("state", read(state), past)]


def make_scan(case: Case, random: Generator) -> Arrays:
    sequences, length, channels, heads = case.take("sequences length channels heads")
    groups, states, mamba2 = case.take("groups states mamba2")
    tokens = sequences * length
    arrays = {
        "u": normal(random, tokens, channels),
        "delta": normal(random, tokens, heads) - 1,
        "a_log": normal(random, heads, 1 if mamba2 else states),
        "b": normal(random, tokens, groups * states),
        "c": normal(random, tokens, groups * states),
        "state": normal(random, sequences * channels, states),
    }
    if mamba2:
        arrays["delta_bias"] = normal(random, 1, heads)
    if length % 2:
        arrays |= {"skip": normal(random, 1, heads), "gate": normal(random, tokens, channels)}
    if "extreme" in case.sizes:
        arrays |= {name: np.sign(arrays[name]) * _EXTREME for name in ("delta", "gate")}
    if "faint" in case.sizes:
        arrays |= {name: arrays[name] + _FAINT for name in ("delta", "gate")}
        arrays |= {name: np.zeros_like(arrays[name]) for name in ("state", "skip")}
    return arrays


def run_scan(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    scan = Scan(**arrays, delta_limit=(0.1, 0.9) if case.sizes["mamba2"] else (0.0, np.inf))
    _, expected, last_state = scan_reference(scan)
    state, out = memory.state(scan.state), memory.output(*expected.shape)
    memory.backend.scan(replace(scan.map(memory.input), state=state), out)
    return [
        Output("out", memory.backend.read(out), expected, SCAN_TOLERANCE),
        Output("state", memory.backend.read(state), last_state, SCAN_TOLERANCE),
    ]


def make_rotary(case: Case, random: Generator) -> Arrays:
    tokens, heads, head_width = case.take("tokens heads head_width")
    return {"x": normal(random, tokens, heads * head_width)}


def run_rotary(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    x, turn = arrays["x"], Rotary(*case.take("head_width rotated pairing start"))
    expected, out = reference.rotary(x, *astuple(turn)), memory.output(*x.shape)
    memory.backend.rotary(memory.input(x), out, turn)
    return [Output("out", memory.backend.read(out), expected)]


def make_score(case: Case, random: Generator) -> Arrays:
    tokens, vocabulary = case.take("tokens vocabulary")
    master = normal(random, tokens, vocabulary) * 30
    logits = master + normal(random, tokens, vocabulary)
    logits[0] = master[0, ::-1]
    # The first of equal peaks wins, whether they fall to one thread or to two.
    logits[-1, 9] = logits[-1, 3::128] = master[-1, [3, 17]] = 900
    targets = random.integers(0, vocabulary, (tokens, 1), np.int32)
    return {"logits": logits, "master": master, "targets": targets}


def run_score(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    logits, master, targets = arrays["logits"], arrays["master"], arrays["targets"]
    expected = reference.score(logits, master, targets, PROBES)
    scores = memory.backend.score(
        memory.input(logits), memory.input(master), memory.backend.upload(targets)
    )
    return [Output(name, scores[name], values, 1e-9) for name, values in expected.items()]


def make_gram(case: Case, random: Generator) -> Arrays:
    tokens, rows, columns = case.take("tokens rows columns")
    shapes = {"left": (tokens, rows), "right": (tokens, columns), "sum": (rows, columns)}
    return {name: normal(random, *shape) for name, shape in shapes.items()}


def run_gram(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    expected = reference.linear(arrays["left"].T, arrays["right"].T, residual=arrays["sum"])
    out = memory.state(arrays["sum"])
    memory.backend.gram(memory.input(arrays["left"]), memory.input(arrays["right"]), out)
    return [Output("out", memory.backend.read(out), expected)]


def _scan_shapes(case: Case) -> list[Shape]:
    states, mamba2, length = case.take("states mamba2 length")
    return [ScanShape(states, bool(mamba2) or states == 1, length)]


OPS = {
    "rmsnorm": Op(make_rmsnorm, run_rmsnorm, lambda case: ["rmsnorm"]),
    "conv": Op(make_conv, run_conv, lambda case: [ConvShape(*case.take("taps length"))]),
    "scan": Op(make_scan, run_scan, _scan_shapes),
    "rotary": Op(make_rotary, run_rotary, lambda case: ["rotary"]),
    "score": Op(make_score, run_score, lambda case: ["score"]),
    "gram": Op(make_gram, run_gram, lambda case: ["gram"]),
}
