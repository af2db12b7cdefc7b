"""A whole layer: with zero weights it is the identity, and with others it is the reference's."""

from collections.abc import Iterator

from numpy.random import Generator

from dtypesweep.formats.registry import DType
from dtypesweep.formats.storage import Storage
from dtypesweep.jobs.check.case import Arrays, Bench, Case, Output, normal
from dtypesweep.jobs.expected import reference_layer_weights
from dtypesweep.models import blocks
from dtypesweep.models.model import StoredModel
from dtypesweep.models.weights import MountedWeights
from dtypesweep.reference import blocks as reference
from dtypesweep.reference.operators import SCAN_TOLERANCE
from dtypesweep.weights.architecture import Architecture, is_swept, layer_prefix
from dtypesweep.weights.master import Master, MasterTensor

_ARCHITECTURES = {
    "mamba": Architecture("mamba", 33, 66, rank=5, bias=True),
    "falcon_mamba": Architecture("falcon_mamba", 33, 66, rank=5, conv_bias=False),
    "mamba2": Architecture("mamba2", 33, 68, heads=4, groups=2, delta_limit=(0.1, 0.9)),
}


def cases(dtype: DType, first: bool) -> Iterator[Case]:
    scale = Storage.of(dtype, "channel").scale
    for family in list(_ARCHITECTURES)[: None if first else 1]:
        for zero in True, False:
            yield Case("block", {"family": family, "tokens": 5, "zero": zero}, dtype.name, scale)


def matrix_shapes(case: Case) -> list[tuple[int, ...]]:
    shapes = _ARCHITECTURES[case.sizes["family"]].layer_shapes()
    return [shape for name, shape in shapes.items() if is_swept(name)]


def make_block(case: Case, random: Generator) -> Arrays:
    size = _ARCHITECTURES[case.sizes["family"]]
    arrays = {"x": normal(random, case.sizes["tokens"], size.width)}
    for name, shape in size.layer_shapes().items():
        arrays[name] = normal(random, *shape) * (shape[-1] ** -0.5 if is_swept(name) else 0.5)
        if case.sizes["zero"] and "_proj." in name:
            arrays[name][:] = 0
    return arrays


def run_block(bench: Bench, case: Case, arrays: Arrays) -> list[Output]:
    backend, size, x = bench.backend, _ARCHITECTURES[case.sizes["family"]], arrays["x"]
    names = {name: layer_prefix(0) + name for name in size.layer_shapes()}
    tensors = {full: MasterTensor.of(full, arrays[name]) for name, full in names.items()}
    master = Master("block", "block", size, tensors)
    model = StoredModel(master, dict.fromkeys(master.matrices, case.storage))
    expected = reference.layer(x, reference_layer_weights(model, 0), size)
    hidden = bench.state(x)
    with MountedWeights(backend, model).block(names) as weights:
        state = blocks.LayerState.empty(backend, size, 1)
        state.reset(backend)
        blocks.layer(backend, size, weights, hidden, state)
    if case.sizes["zero"]:
        return [Output("out", backend.read(hidden), x, exact=True)]
    # The change, so that an output that merely repeats the input cannot pass.
    return [Output("out - x", backend.read(hidden) - x, expected - x, SCAN_TOLERANCE)]
