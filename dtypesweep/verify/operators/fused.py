"""What decoding fuses: a linear with the convolution or the scan after it.

Each part is verified on its own, and the whole must agree with the parts.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from dtypesweep.backends.operators import ConvStep, Matrix, Scan, Tensor
from dtypesweep.backends.shapes import LinearAndScanShape, LinearShape, Shape
from dtypesweep.backends.vendors import KERNEL_SETS
from dtypesweep.formats.registry import DType
from dtypesweep.formats.storage import Storage
from dtypesweep.reference import operators as reference
from dtypesweep.reference.operators import SCAN_TOLERANCE, TOLERANCE
from dtypesweep.verify.case import Arrays, Case, normal
from dtypesweep.verify.expected import conv_reference, reference_decode, scan_reference
from dtypesweep.verify.operator import Operator
from dtypesweep.verify.operators import conv, linear, scan
from dtypesweep.verify.operators.stored import dtype_case, encoded_of, encoded_weights
from dtypesweep.verify.outputs import GuardedMemory, Output
from dtypesweep.verify.sampler import Sampler

# The rows before and after those that are convolved.
_MARGINS = 19, 5
# (tokens, rows, columns) of in_proj, in mamba-130m and in larger models.
_PUBLISHED = (1, 3072, 768), (1, 8192, 2048)


def _spares(sample: Sampler, first: Tensor, out: Tensor, state: Tensor) -> list[Tensor]:
    spares = [sample.backend.empty(*tensor.shape) for tensor in (first, out, state)]
    sample.backend.copy(state, spares[-1])
    return spares


def _agreement(
    sample: Sampler, whole: list[Tensor], parts: list[Tensor], tolerance: float
) -> Iterator[Output]:
    limits = {"projection": TOLERANCE, "out": tolerance, "state": tolerance}
    for (label, limit), actual, expected in zip(limits.items(), whole, parts, strict=True):
        yield Output(label, sample.read(actual), sample.read(expected), limit)


def verify_with_conv(
    sample: Sampler,
    x: Tensor,
    matrix: Matrix,
    projected: Tensor,
    bias: Tensor | None,
    step: ConvStep[Tensor],
    out: Tensor,
) -> Iterator[Output]:
    with sample.backend.scope():
        whole = [projected, out, step.state]
        first, second, state = parts = _spares(sample, *whole)
        yield from linear.verify(sample, x, matrix, first, bias)
        inputs = first[:, step.first : step.first + out.shape[1]]
        yield from conv.verify(sample, inputs, step.weight, step.bias, state, second, x.shape[0])
        sample.backend.linear_and_conv(x, matrix, projected, bias, step, out)
        yield from _agreement(sample, whole, parts, TOLERANCE)


def verify_with_scan(
    sample: Sampler, x: Tensor, matrix: Matrix, bias: Tensor | None, step: Scan[Tensor], out: Tensor
) -> Iterator[Output]:
    with sample.backend.scope():
        whole = [step.delta, out, step.state]
        delta, second, state = parts = _spares(sample, *whole)
        yield from linear.verify(sample, x, matrix, delta, bias)
        yield from scan.verify(sample, replace(step, delta=delta, state=state), second)
        sample.backend.linear_and_scan(x, matrix, bias, step, out)
        yield from _agreement(sample, whole, parts, SCAN_TOLERANCE)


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
        step = ConvStep(_MARGINS[0], memory.input(taps[0]), memory.input(taps[1]), state)
        out = memory.output(*expected.shape)
        backend.linear_and_conv(x, backend.load(encoded), projected, bias, step, out)
    else:
        u, a_log, b, c = (arrays[name] for name in ("u", "a_log", "b", "c"))
        operands = Scan(u, sums.astype(np.float32), a_log, b, c, arrays["state"], arrays["skip"])
        operands, tolerance = replace(operands, gate=arrays["gate"]), SCAN_TOLERANCE
        _, expected, last_state = scan_reference(operands)
        on_device = replace(operands.map(memory.input), delta=projected, state=state)
        out = memory.output(*expected.shape)
        backend.linear_and_scan(x, backend.load(encoded), bias, on_device, out)
    return [
        Output("projection", backend.read(projected), sums),
        Output("out", backend.read(out), expected, tolerance),
        Output("state", backend.read(state), last_state, tolerance),
    ]


def _published(storage: Storage) -> Iterator[Shape]:
    yield LinearAndScanShape(storage, columns=256, states=16)
    for kernels in KERNEL_SETS:
        yield from (LinearShape(storage, *sizes, kernels, conv_taps=4) for sizes in _PUBLISHED)


OPERATOR = Operator(
    name="step",
    verifiers={
        "linear_and_conv": ("linear and convolution", verify_with_conv),
        "linear_and_scan": ("linear and scan", verify_with_scan),
    },
    make=_make,
    run=_run,
    dtype_cases=_cases,
    dtype_shapes=_published,
    case_shapes=_shapes,
)
