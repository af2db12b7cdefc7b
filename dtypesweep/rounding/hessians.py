"""H = Σ x xᵀ over each matrix's inputs, from the master weights, gathered a layer at a time.

The squared error that a change ΔW makes in the matrix's outputs is then tr(ΔW H ΔWᵀ).
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.calibration import Batch
from dtypesweep.backends.operators import Tensor
from dtypesweep.errors import BackendError
from dtypesweep.measure.workload import Workload
from dtypesweep.models.blocks.layer import run_sublayer
from dtypesweep.models.blocks.parts import LayerState
from dtypesweep.models.input_tap import InputTap
from dtypesweep.models.language import Chunk, LanguageModel, Schedule
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.parallel import spans
from dtypesweep.rounding.curvature import empty_batch, read_diagonals
from dtypesweep.rounding.gptq import matrices_at_once
from dtypesweep.spec.architecture import Sublayer
from dtypesweep.spec.blocks import Experts
from dtypesweep.spec.master import Master

# An expert sees few tokens, so its Hessian is shrunk towards the identity, as if by this many more
# for each input. Otherwise GPTQ would move its errors into directions that they merely missed.
_SHRINKAGE = 0.25
# A tied embedding is also looked up, where every column matters alike. This is that use's weight.
_LOOKUP_SHARE = 0.5

# Takes a matrix's name, and some of its inputs.
Look = Callable[[str, Tensor], None]


@dataclass(frozen=True)
class Hessians:
    """Those of one set of inputs: in one matrix, or in each of some experts."""

    # For each matrix that takes these inputs, as q, k and v do: its name in each member.
    takers: list[list[str]]
    sums: Batch[Tensor]
    # To be used in place of the sums' own.
    diagonals: Array


@dataclass(frozen=True)
class Gathering:
    """Whose Hessians to gather, and what to do with them, which may be to overwrite them."""

    names: Collection[str]
    use: Callable[[Hessians], None]
    # Memory that lasts longer, by the name of the first matrix to take the inputs.
    rooms: Mapping[str, Batch[Tensor]] = field(default_factory=dict)
    look: Look | None = None


class Gatherer:
    """Sums one set of inputs. Experts come in order, and are handed over a batch at a time."""

    def __init__(
        self, backend: Backend, master: Master, takers: list[list[str]], gathering: Gathering
    ) -> None:
        self._backend, self._master, self._takers = backend, master, takers
        self._use, firsts = gathering.use, takers[0]
        rows, columns = master.tensors[firsts[0]].shape
        batches = -(-len(firsts) // matrices_at_once(backend, rows, columns))
        count = -(-len(firsts) // batches)
        self._room = gathering.rooms.get(firsts[0]) or empty_batch(backend, count, columns, columns)
        self._left, self._tokens = deque(spans(len(firsts), count)), np.zeros(len(firsts))
        backend.zero(self._room.whole)

    def add(self, place: int, x: Tensor) -> None:
        while place >= self._left[0].stop:
            self._hand_over()
        self._backend.calibration.coarse_gram(x, x, self._room.member(place - self._left[0].start))
        self._tokens[place] += x.shape[0]

    def finish(self) -> None:
        while self._left:
            self._hand_over()

    def _hand_over(self) -> None:
        batch = self._left.popleft()
        takers = [names[batch] for names in self._takers]
        sums = self._room.members(slice(0, batch.stop - batch.start))
        diagonals = read_diagonals(self._backend, sums).astype(np.float64)
        for name, diagonal, tokens in zip(takers[0], diagonals, self._tokens[batch], strict=True):
            if not np.isfinite(diagonal).all():
                raise BackendError(
                    f"in calibration, the inputs of {name} hold a NaN or an infinity"
                )
            if self._master.spec(name).expert is not None:
                diagonal += _SHRINKAGE * diagonal.sum() / (tokens or 1)
            elif name == self._master.architecture.embedding:
                diagonal += _LOOKUP_SHARE * diagonal.mean()
        self._use(Hessians(takers, sums, diagonals))
        if self._left:
            self._backend.zero(self._room.whole)


def input_sets(
    master: Master, names: Iterable[str], wanted: Collection[str]
) -> list[list[list[str]]]:
    """Gives `Hessians.takers` for each set of inputs that a wanted matrix takes."""
    sharing: dict[str, list[str]] = {}
    for name in (name for name in names if master.spec(name).swept):
        sharing.setdefault(master.first_to_take(name), []).append(name)
    alike: dict[str, list[list[str]]] = {}
    for first, takers in sharing.items():
        if any(name in wanted for name in takers):
            alike.setdefault(master.in_any_expert(first), []).append(takers)
    return [[*map(list, zip(*members, strict=True))] for members in alike.values()]


class HessianTap(InputTap):
    """The backend's operators, with every input to these matrices added to their Hessians.

    An expert must see all its tokens at once, since its Hessian may be gone by the next time.
    """

    def __init__(self, mounted: MountedWeights, names: Iterable[str], gathering: Gathering) -> None:
        super().__init__(mounted)
        master, self._gatherers, self._look = mounted.model.master, [], gathering.look
        self._places: dict[str, tuple[Gatherer, int]] = {}
        for takers in input_sets(master, names, gathering.names):
            self._gatherers.append(gatherer := Gatherer(mounted.backend, master, takers, gathering))
            self._places |= {name: (gatherer, place) for place, name in enumerate(takers[0])}

    def add(self, name: str, x: Tensor) -> None:
        if name in self._places:
            gatherer, place = self._places[name]
            gatherer.add(place, x)
            if self._look:
                self._look(name, x)

    def finish(self) -> None:
        for gatherer in self._gatherers:
            gatherer.finish()


def _run_chunks(
    tap: HessianTap,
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
            rows = x[chunk.rows, :]
            length = rows.shape[0] // chunk.sequences
            state = LayerState.empty(backend, (sublayer,), chunk.sequences, length)
            state.reset(backend)
            run_sublayer(tap.operators, mounted, index, sublayer, rows, state)


def gather_in_one_run(backend: Backend, workload: Workload, gathering: Gathering) -> None:
    mounted = MountedWeights(backend, StoredModel.unrounded(workload.master))
    with backend.scope():
        tap = HessianTap(mounted, workload.master.matrices, gathering)
        workload.run_to_calibrate(mounted, tap.operators)
        tap.finish()


def gather_head(
    mounted: MountedWeights, x: Tensor, chunks: list[Chunk], gathering: Gathering
) -> None:
    """Takes the stream after the last layer, and overwrites it."""
    master = mounted.model.master
    with mounted.holding([master.architecture.final_norm]):
        LanguageModel(mounted).finish(mounted.backend, x)
    tap = HessianTap(mounted, [master.head], gathering)
    for chunk in chunks:
        tap.add(master.head, x[chunk.rows, :])
    tap.finish()


def gather_by_layer(backend: Backend, master: Master, inputs: Array, gathering: Gathering) -> None:
    """Goes through each layer's matrices, then the head. An expert that no token reached has 0."""
    mounted = MountedWeights(backend, StoredModel.nearly_unrounded(master))
    network, architecture = LanguageModel(mounted), master.architecture
    chunks = Schedule.of(backend, architecture, inputs.shape[0], inputs.shape[1], None).chunks
    backend.expect(mounted.model.shapes(chunks[0].stop))
    with backend.scope():
        x = backend.empty(inputs.size, architecture.width)
        with mounted.holding([architecture.embedding]):
            network.embed(backend, backend.upload(inputs.reshape(-1, 1)), x)
        for index, layer in enumerate(architecture.layers):
            with backend.scope():
                tap = HessianTap(mounted, master.layer(index).values(), gathering)
                with mounted.holding_layer(index, stacked=False):
                    for sublayer in layer:
                        _run_chunks(tap, mounted, index, sublayer, x, chunks)
                # The factors may need the memory that the layer's weights had.
                tap.finish()
        gather_head(mounted, x, chunks, gathering)
