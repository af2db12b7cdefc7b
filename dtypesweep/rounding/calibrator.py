"""Rounds a model's matrices by GPTQ, on one backend and one calibration."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend, Encode
from dtypesweep.formats.codec import ArraySource, Encoded, clipped_extremes
from dtypesweep.formats.storage import Storage
from dtypesweep.inputs.calibration import WINDOW, windows_wanted
from dtypesweep.inputs.text import with_prefix
from dtypesweep.measure.workload import Workload
from dtypesweep.models.stored import StoredModel
from dtypesweep.rounding.gptq import Curvature, round_compensated
from dtypesweep.rounding.hessians import hessians_by_layer, hessians_in_one_run
from dtypesweep.rounding.progress import OnProgress, no_progress
from dtypesweep.rounding.sampling import sample_text
from dtypesweep.rounding.saved_work import NoSavedWork, SavedMatrices
from dtypesweep.rounding.spill import RoundedMatrices
from dtypesweep.rounding.workers import in_workers, worker_count
from dtypesweep.spec.tensors import HEAD, layer_of

# A tied embedding is also looked up, where every column matters alike. This is that use's weight.
_LOOKUP_SHARE = 0.5
# Hessians are kept up to this size. A larger model's are gathered anew each time.
_KEPT_BYTES = 256 << 20

Result = TypeVar("Result")
Task = Callable[[Curvature | None], Result]


def _with_curvature(task: Task[Result], hessian: Array | None) -> Result:
    return task(None if hessian is None else Curvature.of(hessian))


def _round_each(
    encode: Encode, source: ArraySource, storages: list[Storage], curvature: Curvature | None
) -> list[Encoded]:
    return [round_compensated(encode, source, storage, curvature) for storage in storages]


class Calibrator:
    """Does nothing until a model needs it."""

    def __init__(
        self,
        backend: Backend,
        workload: Workload,
        on_progress: OnProgress = no_progress,
        saved: NoSavedWork | None = None,
    ) -> None:
        self._backend, self._workload, self._master = backend, workload, workload.master
        self._on_progress, self.saved = on_progress, saved or NoSavedWork()
        self._kept: list[tuple[str, Array | None]] = []

    @cached_property
    def inputs(self) -> Array:
        """Gives token ids [windows, tokens], with any BOS."""
        master, calibration = self._master, self._workload.calibration
        if (tokens := calibration.tokens) is None:
            purpose, shape = "text to calibrate on", (windows_wanted(master.architecture), WINDOW)
            backend, on_progress = self._backend, self._on_progress
            tokens = sample_text(
                backend, master, calibration, purpose, shape, on_progress, self.saved
            )
        return with_prefix(tokens, calibration.prefix)

    def _hessians(self) -> Iterator[tuple[str, Array | None]]:
        """Yields (name, Hessian) for each matrix. An embedding that is only looked up has None."""
        master, embedding, seen = self._master, self._master.architecture.embedding, []
        if self._kept:
            yield from self._kept
            return
        keep = sum(4 * master.tensors[k].shape[1] ** 2 for k in master.matrices) <= _KEPT_BYTES
        if self._workload.takes_tokens:
            hessians = hessians_by_layer(self._backend, master, self.inputs)
        else:
            hessians = hessians_in_one_run(self._backend, self._workload)
        with closing(hessians):
            for name, hessian in hessians:
                if name == embedding and hessian is not None:
                    diagonal = hessian.diagonal()
                    np.fill_diagonal(hessian, diagonal + _LOOKUP_SHARE * diagonal.mean())
                seen += [(name, hessian)] * keep
                yield name, hessian
        looked_up = [(embedding, None)] if master.head == HEAD else []
        yield from looked_up
        self._kept = [*seen, *looked_up] * keep

    def for_each_matrix(
        self, stage: str, names: Collection[str], prepare: Callable[[str], Task[Result]]
    ) -> Iterator[tuple[str, Result]]:
        """Runs the task that `prepare` gives for each matrix, perhaps in another process."""
        if not names:
            return
        self._on_progress(stage, 0, len(names))
        # The embedding and the head are too large to leave to one core.
        tasks = (
            (name, partial(_with_curvature, prepare(name), hessian), layer_of(name) is not None)
            for name, hessian in self._hessians()
            if name in names
        )
        for done, entry in enumerate(in_workers(tasks, worker_count(self._master)), 1):
            yield entry
            self._on_progress(stage, done, len(names))

    def round_all(
        self, models: Sequence[StoredModel], rounded: RoundedMatrices | SavedMatrices
    ) -> list[StoredModel]:
        """Gathers each Hessian once for them all. What `rounded` holds is not rounded again."""
        wanted: dict[str, list[Storage]] = {}
        for key in dict.fromkeys(
            key for model in models for key in model.needing_calibration.items()
        ):
            if key not in rounded:
                wanted.setdefault(key[0], []).append(key[1])

        def prepare(name: str) -> Task[list[Encoded]]:
            source = ArraySource(self._master.tensors[name].read(), name)
            for storage in wanted[name]:
                clipped_extremes(source, storage)  # warns, as a worker cannot
            return partial(_round_each, self._backend.encode, source, wanted[name])

        for name, results in self.for_each_matrix("Rounding", wanted, prepare):
            for storage, encoded in zip(wanted[name], results, strict=True):
                rounded.put((name, storage), encoded)
        return [model.with_rounded(lambda *key: rounded.get(key)) for model in models]

    def round(self, model: StoredModel) -> StoredModel:
        return self.round_all([model], RoundedMatrices())[0]
