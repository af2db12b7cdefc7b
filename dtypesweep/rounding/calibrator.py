"""Rounds a model's matrices by GPTQ, on one backend and one calibration."""

from collections.abc import Iterator
from contextlib import closing
from functools import cached_property

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.formats.codec import Encoder
from dtypesweep.inputs.calibration import WINDOW, Calibration, windows_wanted
from dtypesweep.models.stored import StoredModel
from dtypesweep.rounding.gptq import Curvature, round_compensated
from dtypesweep.rounding.hessians import layer_hessians
from dtypesweep.rounding.progress import OnProgress, no_progress
from dtypesweep.rounding.sampling import sample_text
from dtypesweep.rounding.spill import Spill
from dtypesweep.spec import seeded
from dtypesweep.spec.architecture import EMBEDDING
from dtypesweep.spec.master import Master

# A tied embedding is also looked up, where every column matters alike. This is that use's weight.
_LOOKUP_SHARE = 0.5
# Curvatures are kept up to this size. A larger model's are gathered anew each time.
_KEPT_BYTES = 256 << 20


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
        self._kept: list[tuple[str, Curvature | None]] = []

    @cached_property
    def inputs(self) -> Array:
        """Gives token ids [windows, tokens], or for smoke, activations."""
        master, seed = self._master, self._calibration.seed
        shape = windows_wanted(master.architecture), WINDOW
        if self._calibration.tokens is not None:
            return self._calibration.tokens
        if master.is_smoke:
            count = shape[1] * 8 * master.architecture.width
            return seeded.normal(seed, "calibration", 0, count, 1).reshape(8, shape[1], -1)
        return sample_text(
            self._backend, master, seed, "text to calibrate on", shape, self._on_progress
        )

    def _gathered(self) -> Iterator[tuple[str, Curvature | None]]:
        master = self._master
        if EMBEDDING in master.tensors and master.head != EMBEDDING:
            yield EMBEDDING, None
        with closing(layer_hessians(self._backend, master, self.inputs)) as layers:
            for hessians in layers:
                for name, hessian in hessians.items():
                    if name == EMBEDDING:
                        diagonal = hessian.diagonal()
                        np.fill_diagonal(hessian, diagonal + _LOOKUP_SHARE * diagonal.mean())
                    yield name, Curvature.of(hessian)

    def curvatures(self, stage: str) -> Iterator[tuple[str, Curvature | None]]:
        """Yields each matrix's, a layer at a time. An embedding that is only looked up has none."""
        matrices, seen = self._master.matrices, []
        keep = sum(8 * self._master.tensors[name].shape[1] ** 2 for name in matrices) <= _KEPT_BYTES
        for done, entry in enumerate(self._kept or self._gathered(), 1):
            yield entry
            seen += [entry] * keep
            self._on_progress(stage, done, len(matrices))
        self._kept = seen

    def round(self, model: StoredModel, spill: Spill | None = None) -> StoredModel:
        """Matrices that are in `spill` already are not rounded again."""
        spill = spill or Spill()
        wanted = {k: v for k, v in model.needing_calibration.items() if (k, v) not in spill}
        for name, curvature in self.curvatures("Rounding") if wanted else ():
            if storage := wanted.get(name):
                source = self._master.tensors[name]
                if curvature is None:
                    spill.put((name, storage), Encoder(source, storage).encode())
                else:
                    spill.put((name, storage), round_compensated(source, storage, curvature))
        return model.with_rounded(spill.get)
