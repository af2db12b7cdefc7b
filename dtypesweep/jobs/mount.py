"""A model to hold in Python, and to run on inputs of one's own."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from dtypesweep.arrays import Array, as_array
from dtypesweep.backends.select import Choice, open_backend
from dtypesweep.errors import BackendUnavailable, InputError
from dtypesweep.jobs.evaluate import hidden_passes
from dtypesweep.jobs.workload import Overrides, PathLike, Request
from dtypesweep.models import blocks
from dtypesweep.models.language import LanguageModel, Schedule
from dtypesweep.models.model import StoredModel
from dtypesweep.models.weights import MountedWeights


class Model:
    """A model in a dtype, from `build_model`. Weights are encoded when it is mounted."""

    def __init__(self, stored: StoredModel, dtype: str) -> None:
        self._stored = stored
        self.dtype = dtype
        self.weight_bytes = stored.weight_bytes
        self.model_bytes = stored.model_bytes


def build_model(
    model: PathLike = "smoke",
    dtype: str = "float32",
    *,
    scale: str | None = None,
    fit: str = "absmax",
    overrides: Overrides = (),
    seed: int | None = None,
    d_model: int | None = None,
    revision: str | None = None,
) -> Model:
    """`model` is `smoke`, a preset, a path or a hub id."""
    request = Request(model, seed, d_model, revision=revision, scale=scale, fit=fit)
    recipe = replace(request, overrides=overrides).recipe()
    return Model(recipe.model(dtype), recipe.storage(dtype).dtype.name)


class Mounted:
    """A model whose packed weights are on a backend, from `mount`."""

    def __init__(self, weights: MountedWeights) -> None:
        self._weights: MountedWeights | None = weights
        self._last_shape: tuple[int, ...] = ()
        self.backend = weights.backend.identity.backend

    def forward(self, x: ArrayLike) -> Array:
        """Token ids [batch, tokens] to logits; for smoke, [batch, tokens, width] to the same."""
        if self._weights is None:
            raise InputError("the model is no longer mounted: call forward inside `with mount`")
        x, size = as_array(x, "x"), self._weights.model.master.architecture
        if x.shape != self._last_shape:
            self._weights.backend.trim()  # or each new length would keep buffers of its own
            self._last_shape = x.shape
        if size.family == "smoke":
            if x.ndim != 3 or x.shape[2] != size.width or not x.size or x.dtype.kind not in "fiu":
                raise InputError(f"x must be numbers [batch, tokens, {size.width}], not {x.shape}")
            return blocks.smoke(self._weights, x.astype(np.float32))
        if x.ndim != 2 or not x.size or x.dtype.kind not in "iu":
            raise InputError(f"x must be token ids [batch, tokens], not {x.dtype} {x.shape}")
        if x.min() < 0 or x.max() >= size.vocabulary:
            raise InputError(f"token ids must be from 0 to {size.vocabulary - 1}")
        return logits_of(LanguageModel(self._weights), x.astype(np.int32))


def logits_of(network: LanguageModel, tokens: Array) -> Array:
    backend, size = network.backend, network.size
    schedule = Schedule.of(backend, size, tokens.shape[0], tokens.shape[1], None)
    logits = np.empty((tokens.size, size.vocabulary), np.float32)
    with closing(hidden_passes(network, schedule, tokens)) as passes:
        for one, hidden in passes:
            for _, rows in network.logit_blocks(one):
                with network.head() as w:
                    block = backend.empty(rows.stop - rows.start, size.vocabulary)
                    backend.linear(hidden[rows, :], w["head"], block)
                    logits[one.tokens][rows] = backend.read(block)
    return logits.reshape(*tokens.shape, -1)


def mount(
    model: Model, backend: str = "auto", *, device: int | None = None, kernels: str | None = None
) -> AbstractContextManager[Mounted]:
    """Raises BackendUnavailable when a backend that was named cannot be had."""
    if not isinstance(model, Model):
        raise InputError(f"mount takes what build_model returns, not a {type(model).__name__}")
    return _mounted(model, Choice(backend, device, kernels))


@contextmanager
def _mounted(model: Model, choice: Choice) -> Iterator[Mounted]:
    opened, skipped = open_backend(choice)
    if opened is None:
        raise BackendUnavailable(skipped[0].reason, skipped[0].cure)
    with opened:
        mounted = Mounted(MountedWeights(opened, model._stored).mount_all())
        try:
            yield mounted
        finally:
            mounted._weights = None
