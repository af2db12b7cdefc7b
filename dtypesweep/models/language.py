"""A language model, run layer by layer over pieces of the input, so that memory stays bounded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from dtypesweep.backends.base import AnyBackend
from dtypesweep.models.blocks import LayerState, Ops, layer
from dtypesweep.models.weights import Block, MountedWeights
from dtypesweep.parallel import spans
from dtypesweep.weights.architecture import EMBEDDING, FINAL_NORM, Architecture

# Floats of hidden state in a pass, and of recurrent state in a piece.
PASS_ELEMENTS = 1 << 26
_STATE_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Piece:
    """Tokens that go through a layer at once: whole windows, or a stretch of one."""

    start: int
    stop: int
    sequences: int
    fresh: bool = True


@dataclass(frozen=True)
class Pass:
    """Pieces that go through every layer while each is mounted once."""

    pieces: tuple[Piece, ...]

    @property
    def tokens(self) -> slice:
        return slice(self.pieces[0].start, self.pieces[-1].stop)

    def rows(self, piece: Piece) -> slice:
        return slice(piece.start - self.tokens.start, piece.stop - self.tokens.start)


@dataclass(frozen=True)
class Schedule:
    passes: tuple[Pass, ...]
    # Whether windows are cut, so that every layer's state must outlive a pass.
    carries_state: bool

    @classmethod
    def of(
        cls, backend: AnyBackend, size: Architecture, windows: int, length: int, batch: int | None
    ) -> "Schedule":
        most = backend.piece_tokens
        if length > most:
            pieces = [
                Piece(part.start, part.stop, 1, part.start == start)
                for start in range(0, windows * length, length)
                for part in spans(start + length, most, start)
            ]
        else:
            fitting = min(most // length, max(1, _STATE_ELEMENTS // (size.inner * size.states)))
            pieces = [
                Piece(some.start * length, some.stop * length, some.stop - some.start)
                for some in spans(windows, min(batch or fitting, fitting))
            ]
        in_a_pass = max(1, PASS_ELEMENTS // size.width // pieces[0].stop)
        passes = (Pass(tuple(pieces[some])) for some in spans(len(pieces), in_a_pass))
        return cls(tuple(passes), length > most)

    @property
    def pieces(self) -> list[Piece]:
        return [piece for one in self.passes for piece in one.pieces]


class Watcher:
    """Chooses the operators for each part of a forward pass. Verification subclasses it."""

    def __init__(self, backend: AnyBackend) -> None:
        self._backend = backend

    def outside_layers(self, piece: Piece) -> Ops:
        """The operators for the embedding, the final norm and the head."""
        return self._backend

    def layer(self, index: int, piece: Piece, x: Any) -> AbstractContextManager[Ops]:
        """A context within which the layer runs on `x`, in place."""
        return nullcontext(self._backend)


class LanguageModel:
    def __init__(self, weights: MountedWeights, watcher: Watcher | None = None) -> None:
        self.weights, self.backend = weights, weights.backend
        self._master = weights.model.master
        self.size = self._master.architecture
        self.watcher = watcher or Watcher(self.backend)

    def new_state(self, sequences: int) -> list[LayerState]:
        layers = range(self.size.layers)
        return [LayerState.empty(self.backend, self.size, sequences) for _ in layers]

    def hidden(self, ids: Any, one: Pass, states: list[LayerState] | None = None) -> Any:
        """The final, normalised hidden states of a pass. `ids` is an uploaded column."""
        backend, size = self.backend, self.size
        x = backend.empty(ids.shape[0], size.width)
        pieces = [(piece, x[one.rows(piece), :]) for piece in one.pieces]
        with self.weights.block({"table": EMBEDDING}) as w:
            for piece, rows in pieces:
                self.watcher.outside_layers(piece).embed(w["table"], ids[one.rows(piece), :], rows)
        for index in range(size.layers):
            with self.weights.block(self._master.layer(index)) as w:
                for piece, rows in pieces:
                    with backend.scope(), self.watcher.layer(index, piece, rows) as ops:
                        state = (
                            states[index]
                            if states
                            else LayerState.empty(ops, size, piece.sequences)
                        )
                        if piece.fresh:
                            state.reset(ops)
                        layer(ops, size, w, rows, state)
        with self.weights.block({"weight": FINAL_NORM}) as w:
            for piece, rows in pieces:
                self.watcher.outside_layers(piece).rmsnorm(rows, w["weight"], rows, size.epsilon)
        return x

    def head(self) -> AbstractContextManager[Block]:
        """A context in which the head is mounted, as `["head"]`."""
        return self.weights.block({"head": self._master.head})

    def logit_blocks(self, one: Pass) -> Iterator[tuple[Piece, slice]]:
        """The rows of a pass, in blocks whose logits fit in memory."""
        most = max(1, self.backend.logit_elements // self.size.vocabulary)
        for piece in one.pieces:
            rows = one.rows(piece)
            blocks = -(-(rows.stop - rows.start) // most)
            for block in spans(rows.stop, -(-(rows.stop - rows.start) // blocks), rows.start):
                yield piece, block
