"""Rounds a model's matrices in the order that they run, each to make up for the errors before it.

Two streams go through the layers: the master's, and that of the model as it is rounded so far. A
matrix is fitted, on the rounded stream's inputs, to the master's outputs; one that writes to the
stream, to the master's stream itself (Qronos, arXiv 2505.11695; QEP, arXiv 2504.09629). An expert
sees too few tokens for that, so experts and the head are rounded on the master's inputs.
"""

from collections.abc import Callable, Collection, Generator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import product

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Operators, Tensor
from dtypesweep.models.blocks.layer import normalise, run_branch
from dtypesweep.models.blocks.parts import BlockRun, LayerState
from dtypesweep.models.language import Chunk, LanguageModel, Schedule
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.rounding.correction import Correction, ErrorSums
from dtypesweep.rounding.curvature import Curvature
from dtypesweep.rounding.hessians import (
    Gatherer,
    Gathering,
    Hessians,
    HessianTap,
    gather_head,
    input_sets,
)
from dtypesweep.rounding.streams import HostStream, Stream
from dtypesweep.rounding.twins import Reached, Twins, halves
from dtypesweep.spec.architecture import Branch, Sublayer
from dtypesweep.spec.blocks import Experts, Mlp

# Takes the name of each member of a batch.
Round = Callable[[list[str], Curvature, Correction | None], None]
# The master's, and the rounded model's.
_Streams = tuple[Stream, Stream]


@dataclass(frozen=True)
class _Place:
    """A branch, and the two streams: as its sublayer found them, and as they are added to."""

    layer: int
    sublayer: Sublayer
    branch: Branch
    prefix: str
    before: _Streams
    streams: _Streams

    @property
    def is_alone(self) -> bool:
        return self.before is self.streams

    @property
    def ends_in_a_matrix(self) -> bool:
        return not (isinstance(block := self.branch.block, Mlp) and block.output_gate)


class InOrder:
    """Calls `round` for the matrices in `left`. After that, `model` must give them rounded."""

    _room: Tensor

    def __init__(
        self,
        backend: Backend,
        model: StoredModel,
        inputs: Array,
        left: Collection[str],
        round: Round,
    ) -> None:
        self._backend, self._inputs, self._left, self._round = backend, inputs, left, round
        self._model = master = model.master
        self._master = MountedWeights(backend, StoredModel.nearly_unrounded(master))
        self._rounded = MountedWeights(backend, model)
        schedule = Schedule.of(backend, master.architecture, len(inputs), inputs.shape[1], None)
        self._chunks = schedule.chunks

    @property
    def _columns_beside_streams(self) -> int:
        """Says how many more numbers there is memory for, for each token. It may be negative."""
        architecture = self._model.architecture
        # Branches that run side by side need a second pair, for what they all start from.
        count = 4 if any(k.branches[1:] for layer in architecture.layers for k in layer) else 2
        return self._backend.spare_bytes // (4 * self._inputs.size) - count * architecture.width

    def _new_streams(self) -> _Streams:
        kind = Stream if self._columns_beside_streams >= 0 else HostStream
        how = self._backend, self._inputs.size, self._model.architecture.width
        return kind(*how), kind(*how)

    def _new_room(self) -> Tensor:
        """Gives memory for the inputs of the widest matrix that fits beside the streams."""
        most = self._columns_beside_streams
        widths = (self._model.tensors[name].shape[1] for name in self._model.matrices)
        widest = max((width for width in widths if width <= most), default=0)
        return self._backend.empty(self._inputs.size, widest)

    def _copied(self, streams: _Streams) -> _Streams:
        copies = self._new_streams()
        for (stream, copy), chunk in product(zip(streams, copies, strict=True), self._chunks):
            with self._backend.scope():
                copy.put(chunk.rows, stream.get(chunk.rows))
        return copies

    def _gathering(self, sums: ErrorSums | None = None, is_of_outputs: bool = False) -> Gathering:
        backend = self._backend

        def use(hessians: Hessians) -> None:
            # Experts' batches come from within a scope of varying sizes.
            with backend.scope(varying=False):
                curvature = Curvature.of(backend, hessians.sums, hessians.diagonals)
                correction = Correction(backend, sums, curvature, is_of_outputs) if sums else None
                for names in hessians.takers:
                    with backend.scope():
                        self._round(names, curvature, correction)

        return Gathering(self._left, use)

    def _run_branch(
        self,
        ops: Operators,
        weights: MountedWeights,
        place: _Place,
        before: Tensor,
        stream: Tensor,
        sequences: int,
    ) -> None:
        alone = (replace(place.sublayer, branches=(place.branch,)),)
        state = LayerState.empty(self._backend, alone, sequences, stream.shape[0] // sequences)
        state.reset(self._backend)
        normed = normalise(ops, weights, place.layer, place.sublayer, before)
        run_branch(ops, weights, place.layer, place.branch, normed, stream, state)

    def _advance(
        self, ops: Operators, weights: MountedWeights, place: _Place, chunks: list[Chunk]
    ) -> None:
        """Takes one model's stream past the branch."""
        side = (self._master, self._rounded).index(weights)
        for chunk in chunks:
            with place.streams[side].changing(chunk.rows) as x:
                before = x if place.is_alone else place.before[side].get(chunk.rows)
                self._run_branch(ops, weights, place, before, x, chunk.sequences)

    def _joined(self, streams: _Streams, rows: slice) -> Tensor:
        both = self._backend.empty(2 * (rows.stop - rows.start), self._model.architecture.width)
        for stream, half in zip(streams, halves(both), strict=True):
            self._backend.copy(stream.get(rows), half)
        return both

    def _fit(
        self, place: _Place, takers: list[list[str]], earlier: list[str], kept: Tensor | None
    ) -> None:
        """Rounds the matrices of one set of inputs. The last also advances the master's stream."""
        backend, (rows, columns) = self._backend, self._model.tensors[takers[0][0]].shape
        is_last = takers == self._input_sets(place)[-1]
        mends_stream = is_last and place.ends_in_a_matrix
        twins = Twins(self._master, self._rounded, earlier, stops=not is_last)
        gatherer = sums = None
        if any(name in self._left for (name,) in takers):
            sums = ErrorSums(backend, columns, rows if mends_stream else columns)
            gatherer = Gatherer(backend, self._model, takers, self._gathering(sums, mends_stream))
        elif not is_last:
            return
        for chunk in self._chunks:
            with backend.scope():
                both = self._joined(place.streams, chunk.rows)
                x = both if place.is_alone else self._joined(place.before, chunk.rows), both
                with suppress(Reached):
                    self._run_branch(twins.operators, self._master, place, *x, 2 * chunk.sequences)
                if is_last:
                    place.streams[0].put(chunk.rows, halves(both)[0])
                if kept is not None:
                    backend.copy(twins.inputs[1], kept[chunk.rows, :])
                if gatherer and sums:
                    errors, rounded = halves(both) if mends_stream else twins.inputs
                    backend.scale_add(rounded, -1, errors, errors)
                    if mends_stream and (factor := place.branch.output_factor) not in (0, 1):
                        backend.scale_add(errors, 1 / factor, None, errors)
                    gatherer.add(0, twins.inputs[1])
                    sums.add(twins.inputs[1], errors)
        if gatherer:
            gatherer.finish()

    def _names(self, place: _Place) -> list[str]:
        own = place.branch.block.tensors(self._model.architecture.width)
        return [f"{place.prefix}.{name}" for name in own]

    def _input_sets(self, place: _Place) -> list[list[list[str]]]:
        return input_sets(self._model, names := self._names(place), names)

    def _add_outputs(self, place: _Place, name: str, inputs: Tensor) -> None:
        """Advances the rounded stream, from the inputs of the branch's last matrix."""
        backend, run = self._backend, BlockRun(self._backend, self._rounded, place.prefix)
        for chunk in self._chunks:
            with place.streams[1].changing(chunk.rows) as x:
                outputs = run.project(inputs[chunk.rows, :], name.split(".")[-2])
                backend.scale_add(outputs, place.branch.output_factor, x, x)

    def _through_dense(self, place: _Place) -> None:
        backend, earlier = self._backend, list[str]()
        *first, last = self._input_sets(place)
        with ExitStack() as mounted:
            for takers in first:
                with backend.scope():
                    self._fit(place, takers, earlier, None)
                earlier += (name for (name,) in takers)
                mounted.enter_context(self._rounded.holding(earlier))
            columns = self._model.tensors[last[0][0]].shape[1]
            # With its last inputs kept, the rounded branch need not run a second time.
            can_keep = place.ends_in_a_matrix and columns <= self._room.shape[1]
            kept = self._room[:, :columns] if can_keep else None
            with backend.scope():
                self._fit(place, last, earlier, kept)
            mounted.enter_context(self._rounded.holding(self._names(place)))
            if kept is None:
                self._advance(backend, self._rounded, place, self._chunks)
            else:
                self._add_outputs(place, last[0][0], kept)

    def _through_experts(self, place: _Place) -> None:
        names, whole = self._names(place), [Chunk(0, self._inputs.size, 1)]
        with self._backend.scope():
            tap = HessianTap(self._master, names, self._gathering())
            self._advance(tap.operators, self._master, place, whole)
            tap.finish()
        with self._rounded.holding(k for k in names if self._model.spec(k).expert is None):
            self._advance(self._backend, self._rounded, place, whole)

    def _through_sublayer(self, index: int, sublayer: Sublayer, x: _Streams) -> None:
        layer = self._model.architecture.layer_name(index)
        with self._rounded.holding([f"{layer}.{sublayer.norm}.weight"]):
            before = self._copied(x) if sublayer.branches[1:] else x
            for branch in sublayer.branches:
                place = _Place(index, sublayer, branch, f"{layer}.{branch.name}", before, x)
                has_experts = isinstance(branch.block, Experts)
                with self._backend.scope():
                    (self._through_experts if has_experts else self._through_dense)(place)

    def layers(self) -> Generator[int, None, None]:
        """Counts them as they are done, and then does the head. It needs the rounded embedding."""
        backend, architecture = self._backend, self._model.architecture
        with backend.scope():
            ids, x = backend.upload(self._inputs.reshape(-1, 1)), self._new_streams()
            # Every branch uses the same, since a host is slow to give fresh pages.
            self._room = self._new_room()
            for weights, stream in zip((self._master, self._rounded), x, strict=True):
                backend.expect(weights.model.shapes(self._chunks[0].stop))
                with weights.holding([architecture.embedding]):
                    for chunk in self._chunks:
                        with stream.changing(chunk.rows) as own:
                            LanguageModel(weights).embed(backend, ids[chunk.rows, :], own)
            for index, layer in enumerate(architecture.layers):
                with self._master.holding_layer(index, stacked=False):
                    for sublayer in layer:
                        self._through_sublayer(index, sublayer, x)
                yield index + 1
            last = x[0].get(slice(0, self._inputs.size))
            gather_head(self._master, last, self._chunks, self._gathering())
