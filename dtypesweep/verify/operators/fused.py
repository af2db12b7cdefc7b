"""Operators of two parts. Each part is verified on its own, and the whole must agree with them."""

from collections.abc import Iterator
from dataclasses import replace

from dtypesweep.backends.operators import ConvStep, Matrix, Scan, Tensor
from dtypesweep.reference.operators import SCAN_TOLERANCE, TOLERANCE
from dtypesweep.verify.case import Output
from dtypesweep.verify.operators import conv, linear, scan
from dtypesweep.verify.sampler import Sampler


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
