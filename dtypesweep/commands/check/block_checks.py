"""A whole layer: with zero weights it is the identity, and with others it is the reference's."""

from collections.abc import Iterator

from numpy.random import Generator

from dtypesweep.backends.shapes import EncodeShape, LinearShape, Shape
from dtypesweep.commands.check.case import Arrays, Case, GuardedMemory, Op, Output, normal
from dtypesweep.formats.registry import DType
from dtypesweep.formats.storage import Storage
from dtypesweep.models.blocks.layer import run_layer
from dtypesweep.models.blocks.parts import LayerState
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.reference import blocks as reference
from dtypesweep.reference.operators import SCAN_TOLERANCE
from dtypesweep.spec.architecture import Architecture, is_swept, layer_prefix
from dtypesweep.spec.master import Master, MasterTensor
from dtypesweep.verify.expected import reference_layer_weights

_ARCHITECTURES = {
    "mamba": Architecture("mamba", 33, 66, rank=5, bias=True),
    "falcon_mamba": Architecture("falcon_mamba", 33, 66, rank=5, conv_bias=False),
    "mamba2": Architecture("mamba2", 33, 68, heads=4, groups=2, delta_limit=(0.1, 0.9)),
}
# For dtypes in blocks, which would all fall back in the others.
_WIDE = Architecture("mamba", 256, 256, rank=32)


def _architecture(case: Case) -> Architecture:
    return _WIDE if "wide" in case.sizes else _ARCHITECTURES[case.sizes["family"]]


def cases(dtype: DType, first: bool) -> Iterator[Case]:
    scale = Storage.of(dtype, "channel").scale
    wide = {"wide": True} if dtype.scaling.block > 1 else {}
    for family in list(_ARCHITECTURES)[: None if first and not wide else 1]:
        for zero in True, False:
            sizes = {"family": family, "tokens": 5, "zero": zero, **wide}
            yield Case("block", sizes, dtype.name, scale)


def _shapes(case: Case) -> list[Shape]:
    sizes = _architecture(case).layer_shapes()
    matrices = [size for name, size in sizes.items() if is_swept(name)]
    tokens, storage = case.sizes["tokens"], case.storage
    linears = [LinearShape(storage.for_columns(m[1]), tokens, m[0], m[1]) for m in matrices]
    return [EncodeShape(case.storage), *linears]


def make_block(case: Case, random: Generator) -> Arrays:
    architecture = _architecture(case)
    arrays = {"x": normal(random, case.sizes["tokens"], architecture.width)}
    for name, shape in architecture.layer_shapes().items():
        arrays[name] = normal(random, *shape) * (shape[-1] ** -0.5 if is_swept(name) else 0.5)
        if case.sizes["zero"] and "_proj." in name:
            arrays[name][:] = 0
    return arrays


def run_block(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    backend, architecture, x = memory.backend, _architecture(case), arrays["x"]
    names = {name: layer_prefix(0) + name for name in architecture.layer_shapes()}
    tensors = {full: MasterTensor.of(full, arrays[name]) for name, full in names.items()}
    master = Master("block", "block", architecture, tensors)
    model = StoredModel(master, dict.fromkeys(master.matrices, case.storage))
    expected = reference.layer(x, reference_layer_weights(model, 0), architecture)
    hidden = memory.state(x)
    with MountedWeights(backend, model).block(names) as weights:
        state = LayerState.empty(backend, architecture, 1)
        state.reset(backend)
        run_layer(backend, architecture, weights, hidden, state)
    if case.sizes["zero"]:
        return [Output("out", backend.read(hidden), x, exact=True)]
    # The change, so that an output that merely repeats the input cannot pass.
    return [Output("out - x", backend.read(hidden) - x, expected - x, SCAN_TOLERANCE)]


OPS = {"block": Op(make_block, run_block, _shapes)}
