"""A language model, run layer by layer over chunks of the input, so that memory stays bounded."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Operators, Tensor
from dtypesweep.models.blocks.layer import run_layer
from dtypesweep.models.blocks.parts import LayerState
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.state_format import StateFormat
from dtypesweep.parallel import spans
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.blocks import Recurrent

# Floats of hidden state in a pass, and of recurrent state in a chunk.
PASS_ELEMENTS = 1 << 26
_STATE_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Chunk:
    """Tokens that go through a layer at once: whole windows, or a stretch of one."""

    start: int
    stop: int
    sequences: int
    fresh: bool = True

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


@dataclass(frozen=True)
class Pass:
    """Chunks that go through every layer while each is mounted once."""

    chunks: tuple[Chunk, ...]

    @property
    def tokens(self) -> slice:
        return slice(self.chunks[0].start, self.chunks[-1].stop)

    def rows(self, chunk: Chunk) -> slice:
        return slice(chunk.start - self.tokens.start, chunk.stop - self.tokens.start)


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
        most = backend.chunk_tokens
        if length > most:
            chunks = [
                Chunk(part.start, part.stop, 1, part.start == start)
                for start in range(0, windows * length, length)
                for part in spans(start + length, most, start)
            ]
        else:
            states = max((b.inner * b.states for b in architecture.blocks(Recurrent)), default=1)
            fitting = min(most // length, max(1, _STATE_ELEMENTS // states))
            chunks = [
                Chunk(span.start * length, span.stop * length, span.stop - span.start)
                for span in spans(windows, min(batch or fitting, fitting))
            ]
        in_a_pass = max(1, PASS_ELEMENTS // architecture.width // chunks[0].stop)
        passes = (Pass(tuple(chunks[span])) for span in spans(len(chunks), in_a_pass))
        return cls(tuple(passes), length > most)

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for one_pass in self.passes for chunk in one_pass.chunks]


class Watcher:
    """Chooses the operators for each part of a forward pass. Verification subclasses it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def outside_layers(self, chunk: Chunk) -> Operators:
        """Gives the operators for the embedding, the final norm and the head."""
        return self._backend

    def layer(self, index: int, chunk: Chunk, x: Tensor) -> AbstractContextManager[Operators]:
        """Gives a context within which the layer runs on `x`, in place."""
        return nullcontext(self._backend)


class LanguageModel:
    def __init__(
        self,
        weights: MountedWeights,
        watcher: Watcher | None = None,
        state_format: StateFormat | None = None,
    ) -> None:
        self.weights, self.backend = weights, weights.backend
        self._master, self._state_format = weights.model.master, state_format
        self.architecture = self._master.architecture
        self.watcher = watcher or Watcher(self.backend)

    def new_state(self, sequences: int, window: int) -> list[LayerState]:
        layers = self.architecture.layers
        return [LayerState.empty(self.backend, layer, sequences, window) for layer in layers]

    def embed(self, ops: Operators, ids: Tensor, x: Tensor) -> None:
        """Needs the embedding to be mounted."""
        ops.embed(self.weights.matrices[self.architecture.embedding], ids, x)
        if (factor := self.architecture.embedding_factor) != 1:
            ops.scale_add(x, factor, None, x)

    def finish(self, ops: Operators, x: Tensor) -> None:
        """Needs the final norm to be mounted. The logits' factor goes here, where it is cheap."""
        architecture = self.architecture
        ops.rmsnorm(x, self.weights.tensors[architecture.final_norm], x, architecture.epsilon)
        if architecture.logit_factor != 1:
            ops.scale_add(x, architecture.logit_factor, None, x)

    def run_layer(
        self, index: int, chunk: Chunk, x: Tensor, state: LayerState | None = None
    ) -> None:
        """Changes `x` in place. Needs the layer to be mounted."""
        with self.backend.scope(), self.watcher.layer(index, chunk, x) as ops:
            layer, window = self.architecture.layers[index], x.shape[0] // chunk.sequences
            state = state or LayerState.empty(ops, layer, chunk.sequences, window)
            if chunk.fresh:
                state.reset(ops)
            if self._state_format:
                state = replace(state, rounding=self._state_format.rounding(index, chunk.start))
            run_layer(ops, self.weights, index, x, state)

    def hidden(self, ids: Tensor, one_pass: Pass, states: list[LayerState] | None = None) -> Tensor:
        """Gives what the head takes, for a pass. `ids` is an uploaded column."""
        architecture, outside = self.architecture, self.watcher.outside_layers
        x = self.backend.empty(ids.shape[0], architecture.width)
        chunks = [(chunk, x[one_pass.rows(chunk), :]) for chunk in one_pass.chunks]
        with self.weights.holding([architecture.embedding]):
            for chunk, rows in chunks:
                self.embed(outside(chunk), ids[one_pass.rows(chunk), :], rows)
        for index in range(architecture.depth):
            with self.weights.holding_layer(index):
                for chunk, rows in chunks:
                    self.run_layer(index, chunk, rows, states[index] if states else None)
        with self.weights.holding([architecture.final_norm]):
            for chunk, rows in chunks:
                self.finish(outside(chunk), rows)
        return x

    def holding_head(self) -> AbstractContextManager[None]:
        return self.weights.holding([self._master.head])

    def logits(self, ops: Operators, hidden: Tensor, out: Tensor) -> None:
        """Needs the head to be mounted."""
        head = self._master.head
        ops.linear(self.weights.rounded_inputs(ops, hidden, head), self.weights.matrices[head], out)

    def logit_blocks(self, one_pass: Pass) -> Iterator[tuple[Chunk, slice]]:
        """Cuts the rows of a pass into blocks whose logits fit in memory."""
        most = max(1, self.backend.logit_elements // self.architecture.vocabulary)
        for chunk in one_pass.chunks:
            rows = one_pass.rows(chunk)
            blocks = -(-(rows.stop - rows.start) // most)
            for block in spans(rows.stop, -(-(rows.stop - rows.start) // blocks), rows.start):
                yield chunk, block


def hidden_passes(
    network: LanguageModel, schedule: Schedule, tokens: Array
) -> Generator[tuple[Pass, Tensor], None, None]:
    """Gives each pass's final hidden states, which last until the next is asked for."""
    backend = network.backend
    with backend.scope():
        states = network.new_state(1, tokens.shape[1]) if schedule.carries_state else None
        for one_pass in schedule.passes:
            with backend.scope():
                ids = backend.upload(tokens.reshape(-1, 1)[one_pass.tokens])
                yield one_pass, network.hidden(ids, one_pass, states)
