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
from dtypesweep.verify.expected import reference_layer_weights, reference_tensor
from dtypesweep.verify.operators import ROW_SAMPLE, TOKEN_SAMPLE, Verifier
from dtypesweep.verify.verdict import Coverage, Verdict

MODES = ("sample", "full", "off")
# Up to this many weights × tokens, a sample is the whole.
_CHEAP_WORK = 1 << 26
# The reference decodes all of a whole layer. Wiring is the same in every dtype, so a layer of more
# weights than this is compared whole only in the first run, which is the master's.
_CHEAP_LAYER = 1 << 21
_WHOLE_LAYER_TOKENS = 16


def sampled_layers(model: StoredModel) -> set[int]:
    """Picks the first, middle and last layer, and one more for each way of storing a tensor."""
    count = model.master.architecture.layers
    usual = 0, count // 2, count - 1
    chosen, covered = set(usual), set[tuple[str, Storage | None]]()
    for index in (*usual, *range(count)):
        names = model.master.layer(index)
        stored = {(short, model.storages.get(name)) for short, name in names.items()}
        if not stored <= covered:
            chosen.add(index)
            covered |= stored
    return chosen


class VerifySample(Watcher):
    """Verifies the sampled layers on the first and last piece, and one of them as a whole."""

    def __init__(
        self, weights: MountedWeights, schedule: Schedule, mode: str, first_run: bool = True
    ) -> None:
        super().__init__(weights.backend)
        master, pieces = weights.model.master, schedule.pieces
        layers, tokens = master.architecture.layers, pieces[-1].stop
        work = tokens * sum(master.tensors[name].size for name in master.matrices)
        whole = mode == "full" or work <= _CHEAP_WORK
        self._weights, self._first_piece = weights, pieces[0]
        self._uploads_checked: set[str] = set()
        self.verifier = Verifier(weights.backend, weights.origin, whole)
        self._layers = set(range(layers)) if whole else sampled_layers(weights.model)
        self._pieces = set(pieces) if whole else {pieces[0], pieces[-1]}
        layer_size = sum(master.tensors[name].size for name in master.layer(0).values())
        # Every layer of a model is of one kind.
        self._whole_layers = (
            {layers // 2} if whole or first_run or layer_size <= _CHEAP_LAYER else set()
        )
        checked = sum(
            run.stop - run.start
            for piece in self._pieces
            for run in self.verifier.runs(piece.stop - piece.start, TOKEN_SAMPLE)
        )
        rows = None if whole else math.prod(ROW_SAMPLE)
        self._coverage = Coverage(
            len(self._layers), layers, checked, tokens, rows, len(self._whole_layers)
        )

    def _operators(self, piece: Piece, layer: int | None) -> Operators:
        self.verifier.where = "" if layer is None else f" in layer {layer}"
        if piece not in self._pieces or not (layer is None or layer in self._layers):
            return self._weights.backend
        for name, tensor in self._weights.present.tensors.items():
            if name not in self._uploads_checked:
                self._uploads_checked.add(name)
                self.verifier.uploaded(name, tensor, reference_tensor(self._weights.model, name))
        return self.verifier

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
        rows = x[start : start + min(length, _WHOLE_LAYER_TOKENS), :]
        model, before = self._weights.model, self._weights.backend.read(rows)
        yield self._operators(piece, index)
        weights = reference_layer_weights(model, index)
        self.verifier.whole_layer(
            before, rows, reference.layer(before, weights, model.master.architecture)
        )

    @property
    def verdict(self) -> Verdict:
        return replace(self.verifier.verdict, coverage=self._coverage)
