"""H = Σ x xᵀ over each matrix's inputs, from the master weights, gathered a layer at a time.

The squared error that a change ΔW makes in the matrix's outputs is then tr(ΔW H ΔWᵀ).
"""

from collections.abc import Generator

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Tensor
from dtypesweep.errors import BackendError
from dtypesweep.measure.workload import Workload
from dtypesweep.models.blocks.layer import run_sublayer
from dtypesweep.models.blocks.parts import LayerState
from dtypesweep.models.input_tap import InputTap
from dtypesweep.models.language import Chunk, LanguageModel, Schedule
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.rounding.spill import Spill
from dtypesweep.spec.architecture import Sublayer
from dtypesweep.spec.blocks import Experts
from dtypesweep.spec.master import Master

# An expert sees few tokens, so its Hessian is shrunk towards the identity, as if by this many more
# for each input. Otherwise GPTQ would move its errors into directions that they merely missed.
_SHRINKAGE = 0.25

Hessians = Generator[tuple[str, Array | None], None, None]


class _Tap(InputTap):
    """The backend's operators, with every input to these matrices added to their Hessians.

    An expert must see all its tokens at once, since its Hessian then leaves the device with it.
    """

    def __init__(self, mounted: MountedWeights, names: list[str]) -> None:
        super().__init__(mounted)
        self._backend, master = mounted.backend, mounted.model.master
        self._names = [name for name in names if master.spec(name).swept]
        self._sums = {k: self._zeros(k) for k in self._names if master.spec(k).expert is None}
        self._of_experts = Spill[str, Array]()

    def _zeros(self, name: str) -> Tensor:
        columns = self._weights.model.master.tensors[name].shape[1]
        self._backend.zero(total := self._backend.empty(columns, columns))
        return total

    def _read(self, name: str, total: Tensor) -> Array:
        if not np.isfinite((hessian := self._backend.read(total)).diagonal()).all():
            raise BackendError(f"in calibration, the inputs of {name} hold a NaN or an infinity")
        return hessian

    def add(self, name: str, x: Tensor) -> None:
        if name in self._sums:
            self._backend.gram(x, x, self._sums[name])
            return
        self._backend.gram(x, x, total := self._zeros(name))
        hessian = self._read(name, total)
        np.fill_diagonal(hessian, hessian.diagonal() + _SHRINKAGE * hessian.trace() / x.shape[0])
        self._of_experts.put(name, hessian)

    def hessians(self) -> Hessians:
        for name in self._names:
            if name in self._sums:
                yield name, self._read(name, self._sums[name])
            else:
                yield name, self._of_experts.get(name) if name in self._of_experts else None


def _run_chunks(
    tap: _Tap,
    mounted: MountedWeights,
    index: int,
    sublayer: Sublayer,
    x: Tensor,
    chunks: list[Chunk],
) -> None:
    backend = mounted.backend
    if any(isinstance(branch.block, Experts) for branch in sublayer.branches):
        chunks = [Chunk(0, x.shape[0], 1)]
    for chunk in chunks:
        with backend.scope():
            rows = x[chunk.start : chunk.stop, :]
            length = rows.shape[0] // chunk.sequences
            state = LayerState.empty(backend, (sublayer,), chunk.sequences, length)
            state.reset(backend)
            run_sublayer(tap.operators, mounted, index, sublayer, rows, state)


def hessians_in_one_run(backend: Backend, workload: Workload) -> Hessians:
    mounted = MountedWeights(backend, StoredModel.unrounded(workload.master))
    with backend.scope():
        tap = _Tap(mounted, workload.master.matrices)
        workload.run_to_calibrate(mounted, tap.operators)
        yield from tap.hessians()


def hessians_by_layer(backend: Backend, master: Master, inputs: Array) -> Hessians:
    """Yields (name, Hessian) for each layer's matrices, then for the head.

    An expert that no token reached has None.
    """
    mounted = MountedWeights(backend, StoredModel.unrounded(master))
    network, architecture = LanguageModel(mounted), master.architecture
    with backend.scope():
        x = backend.empty(inputs.size, architecture.width)
        with mounted.holding([architecture.embedding]):
            network.embed(backend, backend.upload(inputs.reshape(-1, 1)), x)
        chunks = Schedule.of(backend, architecture, inputs.shape[0], inputs.shape[1], None).chunks
        for index, layer in enumerate(architecture.layers):
            with mounted.holding_layer(index, stacked=False):
                tap = _Tap(mounted, [*master.layer(index).values()])
                for sublayer in layer:
                    _run_chunks(tap, mounted, index, sublayer, x, chunks)
                yield from tap.hessians()
        with mounted.holding([architecture.final_norm]):
            network.finish(backend, x)
        tap = _Tap(mounted, [master.head])
        tap.add(master.head, x)
        yield from tap.hessians()
