"""Rounds a model's matrices by GPTQ, on one backend and one calibration."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.formats.codec import ArraySource, Encoded, clipped_extremes
from dtypesweep.inputs.calibration import WINDOW, Calibration, windows_wanted
from dtypesweep.inputs.text import with_prefix
from dtypesweep.models.stored import StoredModel
from dtypesweep.rounding.gptq import Curvature, round_compensated
from dtypesweep.rounding.hessians import matrix_hessians
from dtypesweep.rounding.progress import OnProgress, no_progress
from dtypesweep.rounding.sampling import sample_text
from dtypesweep.rounding.spill import RoundedMatrices
from dtypesweep.rounding.workers import in_workers, worker_count
from dtypesweep.spec import seeded
from dtypesweep.spec.master import Master
from dtypesweep.spec.tensors import HEAD, layer_of

# A tied embedding is also looked up, where every column matters alike. This is that use's weight.
_LOOKUP_SHARE = 0.5
# Hessians are kept up to this size. A larger model's are gathered anew each time.
_KEPT_BYTES = 256 << 20

Result = TypeVar("Result")
Task = Callable[[Curvature | None], Result]


def _with_curvature(task: Task[Result], hessian: Array | None) -> Result:
    return task(None if hessian is None else Curvature.of(hessian))


class Calibrator:
    """Does nothing until a model needs it."""

    def __init__(
        self,
        backend: Backend,
        master: Master,
        calibration: Calibration,
        on_progress: OnProgress = no_progress,
    ) -> None:
        self._backend, self._master, self._calibration = backend, master, calibration
        self._on_progress = on_progress
        self._kept: list[tuple[str, Array | None]] = []

    @cached_property
    def inputs(self) -> Array:
        """Gives token ids [windows, tokens] with any BOS, or for smoke, activations."""
        master, seed = self._master, self._calibration.seed
        shape = windows_wanted(master.architecture), WINDOW
        if master.is_smoke:
            count = shape[1] * 8 * master.architecture.width
            return seeded.normal(seed, "calibration", 0, count, 1).reshape(8, shape[1], -1)
        if (tokens := self._calibration.tokens) is None:
            purpose = "text to calibrate on"
            tokens = sample_text(
                self._backend, master, self._calibration, purpose, shape, self._on_progress
            )
        return with_prefix(tokens, self._calibration.prefix)

    def _hessians(self) -> Iterator[tuple[str, Array | None]]:
        """Yields each matrix's, a layer at a time. An embedding that is only looked up has none."""
        master, seen = self._master, []
        if self._kept:
            yield from self._kept
            return
        keep = (
            sum(4 * master.tensors[name].shape[1] ** 2 for name in master.matrices) <= _KEPT_BYTES
        )
        embedding = master.architecture.embedding
        with closing(matrix_hessians(self._backend, master, self.inputs)) as hessians:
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
        # The embedding and the head are too large to leave to one core.
        tasks = (
            (name, partial(_with_curvature, prepare(name), hessian), layer_of(name) is not None)
            for name, hessian in self._hessians()
            if name in names
        )
        for done, entry in enumerate(in_workers(tasks, worker_count(self._master)), 1):
            yield entry
            self._on_progress(stage, done, len(names))

    def round(self, model: StoredModel, spill: RoundedMatrices | None = None) -> StoredModel:
        """Matrices that are in `spill` already are not rounded again."""
        spill = spill or RoundedMatrices()
        wanted = {k: v for k, v in model.needing_calibration.items() if (k, v) not in spill}

        def prepare(name: str) -> Task[Encoded]:
            source = ArraySource(self._master.tensors[name].read(), name)
            clipped_extremes(source, wanted[name])  # warns, as a worker cannot
            return partial(round_compensated, source, wanted[name])

        for name, encoded in self.for_each_matrix("Rounding", wanted, prepare) if wanted else ():
            spill.put((name, wanted[name]), encoded)
        return model.with_rounded(lambda name, storage: spill.get((name, storage)))
