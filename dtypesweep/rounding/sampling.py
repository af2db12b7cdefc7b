"""Text that a model writes for itself, at temperature 1, from random first tokens."""

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.errors import BackendError
from dtypesweep.formats.storage import Storage
from dtypesweep.models.language import LanguageModel, Pass, Piece
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.parallel import row_blocks, spans, thread_map
from dtypesweep.rounding.progress import OnProgress
from dtypesweep.spec import seeded
from dtypesweep.spec.blocks import Block
from dtypesweep.spec.master import Master

# Every layer is needed for every token, so all are mounted, at half their size.
_STORAGE = Storage.of("bfloat16")
_STATE_PER_LOGIT = 16


def _draw(logits: Array, uniform: Array) -> Array:
    if not np.isfinite(logits).all():
        raise BackendError("the model gave a NaN or an infinity while it sampled its own text")

    def draw_rows(rows: slice) -> Array:
        weights = np.exp(logits[rows] - logits[rows].max(1, keepdims=True))
        mass = np.cumsum(weights, axis=1, dtype=np.float64)
        drawn: Array = np.count_nonzero(mass[:, :-1] <= uniform[rows, None] * mass[:, -1:], axis=1)
        return drawn

    return np.concatenate(thread_map(draw_rows, row_blocks(*logits.shape)))


def sample_text(
    backend: Backend,
    master: Master,
    seed: int,
    purpose: str,
    shape: tuple[int, int],
    on_progress: OnProgress,
) -> Array:
    """Gives token ids [windows, tokens]. Each `purpose` has random numbers of its own."""
    (windows, length), architecture = shape, master.architecture
    words = seeded.words(seed, purpose, 0, windows * length).reshape(shape)
    uniform = (words >> np.uint64(11)) * 2.0**-53
    tokens = (uniform * architecture.vocabulary).astype(np.int32)
    carried = (block.state_shapes(1, length).values() for block in architecture.blocks(Block))
    state_size = sum(rows * columns for shapes in carried for rows, columns in shapes)
    at_once = max(1, _STATE_PER_LOGIT * backend.logit_elements // state_size)
    batches = spans(windows, min(at_once, backend.piece_tokens))
    model = StoredModel(master, dict.fromkeys(master.matrices, _STORAGE))
    backend.expect(model.shapes(batches[0].stop))
    with backend.scope():
        network = LanguageModel(MountedWeights(backend, model).mount_all())
        for number, batch in enumerate(batches):
            count = batch.stop - batch.start
            with backend.scope():
                states = network.new_state(count, length)
                logits = backend.empty(count, architecture.vocabulary)
                for time in range(length - 1):
                    with backend.scope():
                        step = Pass((Piece(0, count, count, fresh=time == 0),))
                        hidden = network.hidden(
                            backend.upload(tokens[batch, time, None]), step, states
                        )
                        backend.linear(hidden, network.head, logits)
                    tokens[batch, time + 1] = _draw(backend.read(logits), uniform[batch, time + 1])
                    on_progress(
                        f"Sampling {purpose}",
                        number * (length - 1) + time + 1,
                        len(batches) * (length - 1),
                    )
    backend.trim()
    return tokens
