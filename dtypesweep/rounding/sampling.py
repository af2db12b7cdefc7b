"""Text that a model writes for itself, at temperature 1.

A text starts with BOS where the tokenizer adds one, and otherwise with a random token. After an end
token a new text starts, since a model that is left to go on may write nothing but padding.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend, HostTimed
from dtypesweep.errors import BackendError, InputError
from dtypesweep.formats.storage import Storage
from dtypesweep.inputs.calibration import Calibration
from dtypesweep.models.language import Chunk, LanguageModel, Pass
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.parallel import spans
from dtypesweep.rounding.progress import OnProgress
from dtypesweep.rounding.saved_work import NoSavedWork
from dtypesweep.spec import seeded
from dtypesweep.spec.blocks import Block
from dtypesweep.spec.master import Master

# Every layer is needed for every token, so all are mounted, in the first of these that fits. They
# need no search, and below 4 bits a model would not write its own kind of text.
_STORAGES = [Storage.of("int8", "group:128")]
_STORAGES += (Storage.of(name, "group:32") for name in ("int6", "int5", "int4"))
# No text ends sooner, so that a model which remembers its last end token still writes something.
_SHORTEST_TEXT = 16


def sampled_model(backend: Backend, master: Master) -> StoredModel:
    for storage in _STORAGES:
        model = StoredModel(master, dict.fromkeys(master.matrices, storage))
        if model.model_bytes <= backend.model_bytes:
            return model
    raise InputError(
        f"to write its own text {master.source} needs {model.model_bytes / 1e9:.3g} GB even in "
        f"{storage.dtype.name}, and {backend.identity.device['name']} has room for "
        f"{backend.model_bytes / 1e9:.3g}. With {option('calibration')} and {option('text')}, it "
        "runs a layer at a time"
    )


def sampled_batches(backend: Backend, model: StoredModel, windows: int, length: int) -> list[slice]:
    """The states' room is a power of two, so that a little less free memory seldom changes it."""
    architecture = model.master.architecture
    beside_model = backend.model_bytes - model.model_bytes + backend.spare_bytes / 3
    room = 1 << int(min(2 * backend.spare_bytes, beside_model)).bit_length() - 1
    carried = (block.state_shapes(1, length).values() for block in architecture.blocks(Block))
    size = sum(4 * rows * columns for shapes in carried for rows, columns in shapes)
    most = min(room // (size or 1), backend.logit_elements // architecture.vocabulary)
    count = math.ceil(windows / max(1, min(most, backend.chunk_tokens)))
    return spans(windows, math.ceil(windows / count))


class _Texts:
    """Fills in windows a position at a time. They hold random tokens to begin with."""

    def __init__(self, tokens: Array, calibration: Calibration) -> None:
        self.tokens, self._prefix = tokens, calibration.prefix
        self._ends = np.array([*(calibration.tokenizer.ends if calibration.tokenizer else ()), -1])
        # How many tokens each window's present text has.
        self._lengths = np.ones(len(tokens), int)
        if self._prefix:
            tokens[:, 0] = self._prefix[0]

    @property
    def barred(self) -> Array:
        return np.where(self._lengths[:, None] < _SHORTEST_TEXT, self._ends, -1).astype(np.int32)

    def advance(self, drawn: Array, position: int) -> None:
        if drawn.min() < 0:
            raise BackendError("the model gave a NaN or an infinity while it sampled its own text")
        lengths, column = self._lengths, self.tokens[:, position]
        opening = np.take(self._prefix, lengths, mode="clip") if self._prefix else column
        is_drawn = lengths >= max(len(self._prefix), 1)
        column[:] = np.where(is_drawn, drawn, opening)
        self._lengths = np.where(is_drawn & np.isin(drawn, self._ends), 0, lengths + 1)


def _write(
    network: LanguageModel, texts: _Texts, uniform: Array, on_token: Callable[[], None]
) -> None:
    backend, (count, length) = network.backend, uniform.shape
    states, numbers = network.new_state(count, length), backend.upload(uniform)
    ids, logits = (
        backend.upload(texts.tokens[:, :1]),
        backend.empty(count, network.architecture.vocabulary),
    )

    def step() -> None:
        with backend.scope():
            hidden = network.hidden(ids, Pass((Chunk(0, count, count, fresh=False),)), states)
            network.logits(backend, hidden, logits)

    def reset() -> None:
        for state in states:
            state.reset(backend)

    # Recording may take a step of its own.
    reset()
    recording = HostTimed(step) if backend.identity.graph_warning else backend.record(step)
    reset()
    for position in range(1, length):
        with backend.scope():
            barred = backend.upload(texts.barred)
            backend.copy(backend.upload(texts.tokens[:, position - 1, None]), ids)
            recording.replay()
            own = numbers[:, position : position + 1]
            texts.advance(backend.calibration.draw_tokens(logits, barred, own), position)
        on_token()


def sample_text(
    backend: Backend,
    master: Master,
    calibration: Calibration,
    purpose: str,
    shape: tuple[int, int],
    on_progress: OnProgress,
    saved: NoSavedWork,
) -> Array:
    """Gives token ids [windows, tokens], less the first BOS. Each `purpose` draws its own."""
    architecture, prefix = master.architecture, calibration.prefix
    windows, length = shape[0], len(prefix) + shape[1]
    words = seeded.words(calibration.seed, purpose, 0, windows * length).reshape(windows, length)
    tokens = ((words >> np.uint64(11)) * 2.0**-53 * architecture.vocabulary).astype(np.int32)
    uniform = ((words >> np.uint64(40)) * 2.0**-24).astype(np.float32)
    model, left = sampled_model(backend, master), []
    for batch in sampled_batches(backend, model, windows, length):
        if (sampled := saved.recall((purpose, shape, batch))) is None:
            left.append(batch)
        else:
            tokens[batch] = sampled
    if not left:
        return tokens[:, len(prefix) :]
    done, count = itertools.count(1), left[0].stop - left[0].start

    def advance() -> None:
        on_progress(f"Sampling {purpose}", next(done), len(left) * (length - 1))

    backend.expect(["draw_tokens", *model.shapes(count), *model.fused_shapes(count)])
    with backend.scope():
        network = LanguageModel(MountedWeights(backend, model).mount_all())
        for batch in left:
            backend.trim()
            with backend.scope():
                _write(network, _Texts(tokens[batch], calibration), uniform[batch], advance)
            saved.keep((purpose, shape, batch), tokens[batch])
    backend.trim()
    return tokens[:, len(prefix) :]
