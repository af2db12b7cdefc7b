"""Which layers and pieces of a language model's forward pass are verified."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from dtypesweep.backends.operators import Operators, Tensor
from dtypesweep.formats.storage import Storage
from dtypesweep.models.language import Piece, Schedule, Watcher
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.reference import blocks as reference
from dtypesweep.spec.architecture import Architecture, Layer
from dtypesweep.verify.expected import reference_layer_weights, reference_tensor
from dtypesweep.verify.sampler import ROW_SAMPLE, TOKEN_SAMPLE
from dtypesweep.verify.verdict import Coverage, Verdict
from dtypesweep.verify.verifier import Verifier

MODES = ("sample", "full", "off")
# Up to this many weights × tokens, a sample is the whole.
_CHEAP_WORK = 1 << 26
# The reference decodes all of a whole layer. Wiring is the same in every dtype, so a layer of more
# weights than this is compared whole only in the first run, which is the master's.
_CHEAP_LAYER = 1 << 21
_WHOLE_LAYER_TOKENS = 16


def sampled_layers(model: StoredModel) -> set[int]:
    """Picks the first, middle and last layer, and one more for each way of storing a tensor."""
    count = model.master.architecture.depth
    usual = 0, count // 2, count - 1
    chosen, covered = set(usual), set[tuple[str, Storage | None]]()
    for index in (*usual, *range(count)):
        names = model.master.layer(index)
        stored = {(short, model.storages.get(name)) for short, name in names.items()}
        if not stored <= covered:
            chosen.add(index)
            covered |= stored
    return chosen


def _one_of_each_kind(architecture: Architecture, sampled: set[int]) -> set[int]:
    """Prefers a layer that is sampled anyway, and then the one nearest to the middle."""
    kinds: dict[Layer, int] = {}
    middle = architecture.depth // 2
    for index in sorted(
        range(architecture.depth), key=lambda i: (i not in sampled, abs(i - middle))
    ):
        kinds.setdefault(architecture.layers[index], index)
    return set(kinds.values())


class VerifySample(Watcher):
    """Verifies the sampled layers on the first and last piece, and one of each kind as a whole.

    A state or activations that are rounded cannot follow the reference's through a whole layer,
    since the least difference before a rounding can become a whole step after it.
    """

    def __init__(
        self,
        weights: MountedWeights,
        schedule: Schedule,
        mode: str,
        first_run: bool = True,
        rounds_state: bool = False,
    ) -> None:
        super().__init__(weights.backend)
        master, pieces = weights.model.master, schedule.pieces
        layers, tokens = master.architecture.depth, pieces[-1].stop
        work = tokens * sum(master.tensors[name].size for name in master.matrices)
        whole = mode == "full" or work <= _CHEAP_WORK
        self._weights, self._first_piece = weights, pieces[0]
        self._uploads_checked: set[str] = set()
        self.verifier = Verifier(weights.backend, weights.origin, whole)
        self._layers = set(range(layers)) if whole else sampled_layers(weights.model)
        self._pieces = set(pieces) if whole else {pieces[0], pieces[-1]}

        def is_cheap(index: int) -> bool:
            return (
                sum(master.tensors[name].size for name in master.layer(index).values())
                <= _CHEAP_LAYER
            )

        rounds = rounds_state or weights.model.activations
        kinds = set() if rounds else _one_of_each_kind(master.architecture, self._layers)
        self._whole_layers = {index for index in kinds if whole or first_run or is_cheap(index)}
        self._layers |= self._whole_layers
        checked = sum(
            run.stop - run.start
            for piece in self._pieces
            for run in self.verifier.sample.runs(piece.stop - piece.start, TOKEN_SAMPLE)
        )
        rows = None if whole else math.prod(ROW_SAMPLE)
        self._coverage = Coverage(
            len(self._layers), layers, checked, tokens, rows, len(self._whole_layers)
        )

    def _operators(self, piece: Piece, layer: int | None) -> Operators:
        self.verifier.where = "" if layer is None else f" in layer {layer}"
        if piece not in self._pieces or not (layer is None or layer in self._layers):
            return self._weights.backend
        for name, tensor in self._weights.tensors.items():
            if name not in self._uploads_checked:
                self._uploads_checked.add(name)
                self.verifier.uploaded(name, tensor, reference_tensor(self._weights.model, name))
        return self.verifier.operators

    def outside_layers(self, piece: Piece) -> Operators:
        return self._operators(piece, None)

    @contextmanager
    def layer(self, index: int, piece: Piece, x: Tensor) -> Iterator[Operators]:
        if index not in self._whole_layers or piece != self._first_piece:
            yield self._operators(piece, index)
            return
        # The start of the last sequence, whose state is zero and whose rows have an offset.
        length = x.shape[0] // piece.sequences
        start = x.shape[0] - length
        rows, read = (
            slice(start, start + min(length, _WHOLE_LAYER_TOKENS)),
            self.verifier.sample.read,
        )
        before, self.verifier.shares = read(x, rows), None
        yield self._operators(piece, index)
        chosen = None if self.verifier.shares is None else read(self.verifier.shares, rows) != 0
        weights = reference_layer_weights(self._weights.model, index)
        self.verifier.whole_layer(
            before, x[rows, :], reference.layer(before, weights, index, chosen)
        )

    @property
    def verdict(self) -> Verdict:
        return replace(self.verifier.verdict, coverage=self._coverage)
