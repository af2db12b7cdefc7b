"""Text that a model writes for itself, at temperature 1.

A text starts with BOS where the tokenizer adds one, and otherwise with a random token. After an end
token a new text starts, since a model that is left to go on may write nothing but padding.
"""

import numpy as np

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.errors import BackendError, InputError
from dtypesweep.formats.storage import Storage
from dtypesweep.inputs.calibration import Calibration
from dtypesweep.models.language import Chunk, LanguageModel, Pass
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.parallel import row_blocks, spans, thread_map
from dtypesweep.rounding.progress import OnProgress
from dtypesweep.rounding.saved_work import NoSavedWork
from dtypesweep.spec import seeded
from dtypesweep.spec.blocks import Block
from dtypesweep.spec.master import Master

# Every layer is needed for every token, so all are mounted, in the first of these that fits. Any
# device can encode them, and below 4 bits a model would not write its own kind of text.
_STORAGES = [Storage.of(name, "group:32") for name in ("bfloat16", "int8", "int6", "int5", "int4")]
_STATE_PER_LOGIT = 16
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


def _draw(logits: Array, uniform: Array) -> Array:
    if not np.isfinite(logits).all():
        raise BackendError("the model gave a NaN or an infinity while it sampled its own text")

    def draw_rows(rows: slice) -> Array:
        weights = np.exp(logits[rows] - logits[rows].max(1, keepdims=True))
        mass = np.cumsum(weights, axis=1, dtype=np.float64)
        drawn: Array = np.count_nonzero(mass[:, :-1] <= uniform[rows, None] * mass[:, -1:], axis=1)
        return drawn

    return np.concatenate(thread_map(draw_rows, row_blocks(*logits.shape)))


class _Texts:
    """Fills in windows a position at a time. They hold random tokens to begin with."""

    def __init__(self, tokens: Array, uniform: Array, calibration: Calibration) -> None:
        self._tokens, self._uniform, self._prefix = tokens, uniform, calibration.prefix
        self._ends = np.array(calibration.tokenizer.ends if calibration.tokenizer else (), int)
        # How many tokens each window's present text has.
        self._lengths = np.ones(len(tokens), int)
        if self._prefix:
            tokens[:, 0] = self._prefix[0]

    def advance(self, logits: Array, position: int) -> None:
        lengths, column = self._lengths, self._tokens[:, position]
        logits[np.ix_(lengths < _SHORTEST_TEXT, self._ends)] = logits.min()
        drawn = _draw(logits, self._uniform[:, position])
        opening = np.take(self._prefix, lengths, mode="clip") if self._prefix else column
        is_drawn = lengths >= max(len(self._prefix), 1)
        column[:] = np.where(is_drawn, drawn, opening)
        self._lengths = np.where(is_drawn & np.isin(drawn, self._ends), 0, lengths + 1)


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
    uniform = (words >> np.uint64(11)) * 2.0**-53
    tokens = (uniform * architecture.vocabulary).astype(np.int32)
    carried = (block.state_shapes(1, length).values() for block in architecture.blocks(Block))
    state_size = sum(rows * columns for shapes in carried for rows, columns in shapes)
    at_once = max(1, _STATE_PER_LOGIT * backend.logit_elements // state_size)
    batches = spans(windows, min(at_once, backend.chunk_tokens))
    left = []
    for batch in batches:
        if (sampled := saved.recall((purpose, shape, batch))) is None:
            left.append(batch)
        else:
            tokens[batch] = sampled
    if not left:
        return tokens[:, len(prefix) :]
    model = sampled_model(backend, master)
    backend.expect(model.shapes(batches[0].stop))
    with backend.scope():
        network = LanguageModel(MountedWeights(backend, model).mount_all())
        for number, batch in enumerate(left):
            count = batch.stop - batch.start
            with backend.scope():
                states = network.new_state(count, length)
                logits = backend.empty(count, architecture.vocabulary)
                texts = _Texts(tokens[batch], uniform[batch], calibration)
                for time in range(length - 1):
                    with backend.scope():
                        step = Pass((Chunk(0, count, count, fresh=time == 0),))
                        ids = backend.upload(tokens[batch, time, None])
                        hidden = network.hidden(ids, step, states)
                        network.logits(backend, hidden, logits)
                    texts.advance(backend.read(logits), time + 1)
                    done = number * (length - 1) + time + 1
                    on_progress(f"Sampling {purpose}", done, len(left) * (length - 1))
            saved.keep((purpose, shape, batch), tokens[batch])
    backend.trim()
    return tokens[:, len(prefix) :]
