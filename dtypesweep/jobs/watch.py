"""Which layers and pieces of a language model's forward pass are verified."""

import math
from dataclasses import replace

from dtypesweep.jobs.records import Coverage
from dtypesweep.jobs.verify import ROW_SAMPLE, TOKEN_SAMPLE, Verdict, Verifier
from dtypesweep.models.blocks import Ops
from dtypesweep.models.language import Piece, Schedule
from dtypesweep.models.weights import MountedWeights

MODES = ("sample", "full", "off")
# Up to this many weights × tokens, a sample is the whole.
_CHEAP_WORK = 2 << 30


class Watch:
    """A sample is the first, middle and last layer, on the first and last piece."""

    def __init__(self, weights: MountedWeights, schedule: Schedule, mode: str) -> None:
        master, pieces = weights.model.master, schedule.pieces
        layers, tokens = master.architecture.layers, pieces[-1].stop
        work = tokens * sum(master.tensors[name].size for name in master.matrices)
        whole = mode == "full" or work <= _CHEAP_WORK
        self._weights = weights
        self._uploads_checked: set[str] = set()
        self.verifier = Verifier(weights.backend, weights.origin, whole)
        self._layers = set(range(layers)) if whole else {0, layers // 2, layers - 1}
        self._pieces = set(pieces) if whole else {pieces[0], pieces[-1]}
        checked = sum(
            run.stop - run.start
            for piece in self._pieces
            for run in self.verifier.runs(piece.stop - piece.start, TOKEN_SAMPLE)
        )
        rows = None if whole else math.prod(ROW_SAMPLE)
        self._coverage = Coverage(len(self._layers), layers, checked, tokens, rows)

    def __call__(self, layer: int | None, piece: Piece) -> Ops:
        self.verifier.where = "" if layer is None else f" in layer {layer}"
        if piece not in self._pieces or not (layer is None or layer in self._layers):
            return self._weights.backend
        for name, tensor in self._weights.unswept().items():
            if name not in self._uploads_checked:
                self._uploads_checked.add(name)
                self.verifier.uploaded(name, tensor, self._weights.unswept_values(name))
        return self.verifier

    @property
    def verdict(self) -> Verdict:
        return replace(self.verifier.verdict, coverage=self._coverage)
