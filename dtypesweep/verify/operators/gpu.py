"""Checks of what only a GPU has: graphs, and its vendor's own library."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.random import Generator

from dtypesweep.backends.operators import Rotary
from dtypesweep.errors import BackendUnavailable
from dtypesweep.formats.codec import encode
from dtypesweep.reference import operators as reference
from dtypesweep.verify.case import Arrays, Case, cases_of, normal
from dtypesweep.verify.operator import Operator, Skipped
from dtypesweep.verify.operators import rotary
from dtypesweep.verify.outputs import GuardedMemory, Output

if TYPE_CHECKING:
    from dtypesweep.backends.gpu.backend import GpuBackend
    from dtypesweep.backends.gpu.layout import DeviceTensor
    from dtypesweep.backends.gpu.runtime import Captured


def run_graph(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    backend, rope = memory.backend, Rotary(*case.take("head_width rotated pairing start"))
    if not backend.has_graphs:
        raise Skipped("the CPU has no graphs")
    x, out = memory.input(arrays["x"]), memory.output(*arrays["x"].shape)
    poison = memory.input(np.full_like(arrays["x"], np.nan))
    graph = cast("Captured", backend.record(lambda: backend.rotary(x, out, rope)))

    def replayed(label: str, expected: Rotary) -> Output:
        backend.copy(poison, out)
        graph.replay()
        return Output(label, backend.read(out), reference.rotary(arrays["x"], **vars(expected)))

    captured, moved = replayed("as captured", rope), replace(rope, start=case.sizes["new_start"])
    graph.update(lambda: backend.rotary(x, out, moved))
    return [captured, replayed("as updated", moved)]


def make_vendor(case: Case, random: Generator) -> Arrays:
    tokens, rows, columns = case.take("tokens rows columns")
    shapes = {"x": (tokens, columns), "weight": (rows, columns), "bias": (1, rows)}
    return {name: normal(random, *shape) for name, shape in shapes.items()}


def run_vendor(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    backend = memory.backend
    if backend.identity.backend != "rocm":
        raise Skipped("hipBLASLt is part of ROCm")
    from dtypesweep.backends.gpu.hipblaslt import linear_bias_relu

    operands = arrays["x"], arrays["weight"], arrays["bias"]
    expected = reference.linear(*operands, relu=True)
    (x, weight, bias), theirs = map(backend.upload, operands), memory.output(*expected.shape)
    try:
        tensors = cast("list[DeviceTensor]", [x, weight, bias, theirs])
        linear_bias_relu(cast("GpuBackend", backend), *tensors)
    except BackendUnavailable as absence:
        raise Skipped(f"hipBLASLt: {absence.reason}") from absence
    ours = memory.output(*expected.shape)
    backend.linear(x, backend.load(encode(arrays["weight"], "float32")), ours, bias, relu=True)
    return [
        Output("hipBLASLt", backend.read(theirs), expected),
        Output("ours against hipBLASLt", backend.read(ours), backend.read(theirs)),
    ]


GRAPH = Operator(
    name="graph",
    make=rotary.make,
    run=run_graph,
    cases=cases_of("graph", f"{rotary.SIZES} new_start", (5, 3, 64, 32, 64, 3, 41)),
    shapes=["rotary"],
    is_compiled=False,
)
_VENDOR_CASES = cases_of("vendor", "tokens rows columns", (64, 48, 32))
VENDOR = Operator(
    name="vendor", make=make_vendor, run=run_vendor, cases=_VENDOR_CASES, is_compiled=False
)
