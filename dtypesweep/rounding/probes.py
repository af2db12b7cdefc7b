"""Measures the KL that comes of rounding some matrices coarsely, and leaving the rest as they are.

Up to its first rounded layer a probe is the master, so it starts there from the master's stream.
Probes go through the layers together, so that each layer is mounted once for them all, and the
master's logits are worked out once.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Tensor
from dtypesweep.formats.storage import Storage
from dtypesweep.measure import metrics
from dtypesweep.models.language import Chunk, LanguageModel, Pass, Schedule
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.parallel import spans
from dtypesweep.rounding.progress import OnProgress
from dtypesweep.rounding.saved_work import NoSavedWork
from dtypesweep.spec.master import Master
from dtypesweep.spec.tensors import kind_of, layer_of

# It fits any width, and needs no search.
PROBE = Storage.of("int4", "group:32")
_PROBE_WINDOWS = 16
# With this many, SmolLM2-135M's mix is predicted to do at most 1% more damage than with 16.
_LEAST_PROBE_WINDOWS = 4
_MIDDLE_BANDS = 6


def _band(layer: int | None, layers: int) -> int | None:
    """The first and last layer are unlike the rest, so each is probed alone."""
    if layer is None or layer in (0, layers - 1):
        return layer
    return 1 + (layer - 1) * min(_MIDDLE_BANDS, layers - 2) // (layers - 2)


def probe_groups(master: Master, names: Sequence[str]) -> list[list[str]]:
    groups: dict[tuple[str, int | None], list[str]] = {}
    for name in names:
        key = kind_of(name), _band(layer_of(name), master.architecture.depth)
        groups.setdefault(key, []).append(name)
    return list(groups.values())


def probe_windows(calibration: Array, probes: int = 1) -> Array:
    """Picks so many that the probes, through half the layers on average, cost about one pass."""
    count = min(max(2 * len(calibration) // probes, _LEAST_PROBE_WINDOWS), _PROBE_WINDOWS)
    return calibration[:: max(1, len(calibration) // count)][:count]


class _Run:
    """A model with some matrices rounded, and its stream of hidden states."""

    def __init__(
        self, backend: Backend, model: StoredModel, rounded: Sequence[str], tokens: int
    ) -> None:
        master, storages = model.master, model.storages | dict.fromkeys(rounded, PROBE)
        self.network = LanguageModel(MountedWeights(backend, StoredModel(master, storages)))
        self.rounded, self.layers = set(rounded), {layer_of(name) for name in rounded}
        self.x = backend.empty(tokens, master.architecture.width)


def _through_layers(
    master: _Run, probes: list[_Run], ids: Tensor, chunks: list[Chunk], on_layer: Callable[[], None]
) -> None:
    backend, architecture = master.network.backend, master.network.architecture
    started = [master, *(run for run in probes if architecture.embedding in run.rounded)]
    for run in started:
        with run.network.weights.holding([architecture.embedding]):
            run.network.embed(backend, ids, run.x)

    def start(runs: list[_Run]) -> None:
        for run in runs:
            if run not in started:
                backend.copy(master.x, run.x)
                started.append(run)

    def advance(network: LanguageModel, index: int, runs: list[_Run]) -> None:
        for run, chunk in itertools.product(runs, chunks):
            network.run_layer(index, chunk, run.x[chunk.rows, :])

    for index in range(architecture.depth):
        start(differing := [run for run in probes if index in run.layers])
        with master.network.weights.holding_layer(index):
            advance(master.network, index, [run for run in started if run not in differing])
            for run in differing:
                own = run.network.weights
                with own.borrowing(master.network.weights), own.holding_layer(index):
                    advance(run.network, index, [run])
        on_layer()
    start(probes)
    with master.network.weights.holding([architecture.final_norm]):
        for run in started:
            master.network.finish(backend, run.x)


def _kls(
    backend: Backend,
    model: Master,
    tokens: Array,
    groups: list[list[str]],
    on_layer: Callable[[], None],
) -> list[float]:
    architecture, windows, length = model.architecture, *tokens.shape
    chunks = Schedule.of(backend, architecture, windows, length, None).chunks
    unrounded = StoredModel.nearly_unrounded(model)
    master, *probes = (_Run(backend, unrounded, names, tokens.size) for names in ([], *groups))
    for stored in unrounded, StoredModel(model, dict.fromkeys(model.matrices, PROBE)):
        backend.expect(stored.shapes(chunks[0].stop))
    ids = backend.upload(tokens.reshape(-1, 1))
    _through_layers(master, probes, ids, chunks, on_layer)

    heads = [run.network if model.head in run.rounded else master.network for run in probes]
    kls = np.empty((len(probes), tokens.size))
    with ExitStack() as mounted:
        for network in master.network, *heads:
            mounted.enter_context(network.holding_head())
        for _, rows in master.network.logit_blocks(Pass(tuple(chunks))):
            with backend.scope():
                logits, master_logits = (
                    backend.empty(rows.stop - rows.start, architecture.vocabulary) for _ in range(2)
                )
                master.network.logits(backend, master.x[rows, :], master_logits)
                for run, head, kl in zip(probes, heads, kls, strict=True):
                    head.logits(backend, run.x[rows, :], logits)
                    kl[rows] = backend.score(logits, master_logits, ids[rows, :])["kl"]
    return [metrics.window_mean(kl.reshape(tokens.shape))[0] or 0.0 for kl in kls]


def probe(
    backend: Backend,
    master: Master,
    tokens: Array,
    groups: list[list[str]],
    on_progress: OnProgress,
    saved: NoSavedWork,
) -> list[float]:
    """Gives the KL on these windows with each group of matrices rounded."""
    at_once = max(1, backend.rounding_bytes // (4 * tokens.size * master.architecture.width))
    kls = [saved.recall(("probe", names)) for names in groups]
    left = [index for index, found in enumerate(kls) if found is None]
    batches = [left[span] for span in spans(len(left), at_once)]
    done, total = itertools.count(1), len(batches) * (master.architecture.depth + 1)

    def advance() -> None:
        on_progress("Probing", next(done), total)

    for batch in batches:
        with backend.scope():
            found = _kls(backend, master, tokens, [groups[index] for index in batch], advance)
        for index, kl in zip(batch, map(np.array, found), strict=True):
            kls[index] = kl
            saved.keep(("probe", groups[index]), kl)
        advance()
    return [max(float(kl), 0.0) for kl in kls if kl is not None]
