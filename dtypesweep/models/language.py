"""A language model, run layer by layer over pieces of the input, so that memory stays bounded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Operators, Tensor
from dtypesweep.models.blocks.layer import run_layer
from dtypesweep.models.blocks.parts import LayerState
from dtypesweep.models.mounted import MountedBlock, MountedWeights
from dtypesweep.parallel import spans
from dtypesweep.spec.architecture import EMBEDDING, FINAL_NORM, Architecture

# Floats of hidden state in a pass, and of recurrent state in a piece.
PASS_ELEMENTS = 1 << 26
_STATE_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Piece:
    """Tokens that go through a layer at once: whole windows, or a stretch of one_pass."""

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
        cls,
        backend: Backend,
        architecture: Architecture,
        windows: int,
        length: int,
        batch: int | None,
    ) -> "Schedule":
        most = backend.piece_tokens
        if length > most:
            pieces = [
                Piece(part.start, part.stop, 1, part.start == start)
                for start in range(0, windows * length, length)
                for part in spans(start + length, most, start)
            ]
        else:
            fitting = min(
                most // length,
                max(1, _STATE_ELEMENTS // (architecture.inner * architecture.states)),
            )
            pieces = [
                Piece(span.start * length, span.stop * length, span.stop - span.start)
                for span in spans(windows, min(batch or fitting, fitting))
            ]
        in_a_pass = max(1, PASS_ELEMENTS // architecture.width // pieces[0].stop)
        passes = (Pass(tuple(pieces[span])) for span in spans(len(pieces), in_a_pass))
        return cls(tuple(passes), length > most)

    @property
    def pieces(self) -> list[Piece]:
        return [piece for one_pass in self.passes for piece in one_pass.pieces]


class Watcher:
    """Chooses the operators for each part of a forward pass. Verification subclasses it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def outside_layers(self, piece: Piece) -> Operators:
        """Gives the operators for the embedding, the final norm and the head."""
        return self._backend

    def layer(self, index: int, piece: Piece, x: Tensor) -> AbstractContextManager[Operators]:
        """Gives a context within which the layer runs on `x`, in place."""
        return nullcontext(self._backend)


class LanguageModel:
    def __init__(self, weights: MountedWeights, watcher: Watcher | None = None) -> None:
        self.weights, self.backend = weights, weights.backend
        self._master = weights.model.master
        self.architecture = self._master.architecture
        self.watcher = watcher or Watcher(self.backend)

    def new_state(self, sequences: int) -> list[LayerState]:
        layers = range(self.architecture.layers)
        return [LayerState.empty(self.backend, self.architecture, sequences) for _ in layers]

    def hidden(self, ids: Tensor, one_pass: Pass, states: list[LayerState] | None = None) -> Tensor:
        """Gives the final, normalised hidden states of a pass. `ids` is an uploaded column."""
        backend, architecture = self.backend, self.architecture
        x = backend.empty(ids.shape[0], architecture.width)
        pieces = [(piece, x[one_pass.rows(piece), :]) for piece in one_pass.pieces]
        with self.weights.block({"table": EMBEDDING}) as weights:
            for piece, rows in pieces:
                self.watcher.outside_layers(piece).embed(
                    weights.matrices["table"], ids[one_pass.rows(piece), :], rows
                )
        for index in range(architecture.layers):
            with self.weights.block(self._master.layer(index)) as weights:
                for piece, rows in pieces:
                    with backend.scope(), self.watcher.layer(index, piece, rows) as ops:
                        state = (
                            states[index]
                            if states
                            else LayerState.empty(ops, architecture, piece.sequences)
                        )
                        if piece.fresh:
                            state.reset(ops)
                        run_layer(ops, architecture, weights, rows, state)
        with self.weights.block({"weight": FINAL_NORM}) as weights:
            for piece, rows in pieces:
                self.watcher.outside_layers(piece).rmsnorm(
                    rows, weights.tensors["weight"], rows, architecture.epsilon
                )
        return x

    def head(self) -> AbstractContextManager[MountedBlock]:
        """Gives a context in which the head is mounted, as `matrices["head"]`."""
        return self.weights.block({"head": self._master.head})

    def logit_blocks(self, one_pass: Pass) -> Iterator[tuple[Piece, slice]]:
        """Cuts the rows of a pass into blocks whose logits fit in memory."""
        most = max(1, self.backend.logit_elements // self.architecture.vocabulary)
        for piece in one_pass.pieces:
            rows = one_pass.rows(piece)
            blocks = -(-(rows.stop - rows.start) // most)
            for block in spans(rows.stop, -(-(rows.stop - rows.start) // blocks), rows.start):
                yield piece, block
