"""The operators that decoding fuses: a linear with the convolution or the scan after it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from dtypesweep.backends.operators import ConvStep, Scan
from dtypesweep.backends.shapes import LinearAndScanShape, LinearShape, Shape
from dtypesweep.commands.check.storage_checks import dtype_case, encoded_of, encoded_weights
from dtypesweep.formats.registry import DType
from dtypesweep.reference import operators as reference
from dtypesweep.reference.operators import SCAN_TOLERANCE
from dtypesweep.verify.case import Arrays, Case, GuardedMemory, Op, Output, normal
from dtypesweep.verify.expected import conv_reference, reference_decode, scan_reference

# The rows before and after those that are convolved.
_MARGINS = 19, 5


def _cases(dtype: DType, first: bool) -> Iterator[Case]:
    # (tokens, taps), the last two of which no kernel fuses.
    small = ((3, 4), (1, 2), (1, 1), (9, 4)) if first else ()
    convs = [("portable", tokens, 77, taps) for tokens, taps in small]
    # With this many rows and few bits, it is linear_single's.
    convs += [("matrix", 2, 1029, 4)] * (dtype.bits <= 4)
    for kernels, tokens, rows, taps in convs:
        sizes = {"tokens": tokens, "rows": rows, "columns": 300, "taps": taps}
        yield dtype_case("step", dtype, "group:48", kernels, then="conv", **sizes)
    # (tokens, columns, states), the last of which is too wide to fuse.
    scans = (3, 161, 16), (1, 5, 7), (2, 257, 16)
    for tokens, columns, states in scans[: None if first else 1]:
        sizes = {"tokens": tokens, "rows": 77, "columns": columns, "states": states}
        yield dtype_case("step", dtype, "group:48", None, then="scan", **sizes)


def _shapes(case: Case) -> list[Shape]:
    tokens, rows, columns = case.take("tokens rows columns")
    if case.sizes["then"] == "conv":
        return [LinearShape(case.storage, tokens, rows, columns, case.kernels, case.sizes["taps"])]
    return [LinearAndScanShape(case.storage, columns, case.sizes["states"])]


def _make(case: Case, random: Generator) -> Arrays:
    tokens, rows, columns = case.take("tokens rows columns")
    if case.sizes["then"] == "conv":
        channels, taps = rows - sum(_MARGINS), case.sizes["taps"]
        shapes = {"taps": (channels, taps), "conv_bias": (1, channels)}
        shapes["state"] = tokens * (taps - 1), channels
    else:
        states = case.sizes["states"]
        shapes = {"u": (tokens, rows), "gate": (tokens, rows), "a_log": (rows, states)}
        shapes |= {"b": (tokens, states), "c": (tokens, states), "skip": (1, rows)}
        shapes["state"] = tokens * rows, states
    arrays = {name: normal(random, *shape) for name, shape in shapes.items()}
    arrays["x"] = normal(random, tokens, columns) * columns**-0.5
    arrays["bias"] = normal(random, 1, rows)
    return encoded_weights(case, random) | arrays


def _run(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    backend, encoded = memory.backend, encoded_of(case, arrays)
    sums = reference.linear(arrays["x"], reference_decode(encoded), arrays["bias"])
    x, bias = memory.input(arrays["x"]), memory.input(arrays["bias"])
    state, projected = memory.state(arrays["state"]), memory.output(*sums.shape)
    if case.sizes["then"] == "conv":
        taps, tolerance = (arrays["taps"], arrays["conv_bias"]), reference.TOLERANCE
        inputs = sums[:, _MARGINS[0] : -_MARGINS[1]]
        expected, last_state = conv_reference(inputs, *taps, arrays["state"], len(sums))
        conv = ConvStep(_MARGINS[0], memory.input(taps[0]), memory.input(taps[1]), state)
        out = memory.output(*expected.shape)
        backend.linear_and_conv(x, backend.load(encoded), projected, bias, conv, out)
    else:
        u, a_log, b, c = (arrays[name] for name in ("u", "a_log", "b", "c"))
        scan = Scan(u, sums.astype(np.float32), a_log, b, c, arrays["state"], arrays["skip"])
        scan, tolerance = replace(scan, gate=arrays["gate"]), SCAN_TOLERANCE
        _, expected, last_state = scan_reference(scan)
        on_device = replace(scan.map(memory.input), delta=projected, state=state)
        out = memory.output(*expected.shape)
        backend.linear_and_scan(x, backend.load(encoded), bias, on_device, out)
    return [
        Output("projection", backend.read(projected), sums),
        Output("out", backend.read(out), expected, tolerance),
        Output("state", backend.read(state), last_state, tolerance),
    ]


OPS = {"step": Op(_make, _run, _shapes, dtype_cases=_cases)}
