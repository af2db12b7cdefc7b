"""Rounds a model's matrices by GPTQ, on one backend and one calibration."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from functools import cached_property

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.calibration import Batch
from dtypesweep.backends.operators import Tensor
from dtypesweep.backends.shapes import CALIBRATION_SHAPES
from dtypesweep.formats.codec import Encoded
from dtypesweep.formats.storage import Storage
from dtypesweep.inputs.calibration import WINDOW, rough_windows
from dtypesweep.inputs.text import with_prefix
from dtypesweep.measure.workload import Workload
from dtypesweep.models.stored import StoredModel
from dtypesweep.parallel import one_behind
from dtypesweep.rounding.batches import BatchRounder
from dtypesweep.rounding.costs import Costs
from dtypesweep.rounding.curvature import Curvature, empty_batch
from dtypesweep.rounding.hessians import (
    Gathering,
    Hessians,
    Look,
    gather_by_layer,
    gather_in_one_run,
)
from dtypesweep.rounding.in_order import InOrder
from dtypesweep.rounding.outliers import OutlierSearch
from dtypesweep.rounding.progress import OnProgress, no_progress
from dtypesweep.rounding.retries import tries_wanted
from dtypesweep.rounding.sampling import sample_text
from dtypesweep.rounding.saved_work import NoSavedWork, SavedMatrices
from dtypesweep.rounding.spill import Key, RoundedMatrices
from dtypesweep.spec.tensors import HEAD

# Takes the name of each member of a batch. An embedding that is only looked up has no curvature.
Task = Callable[[list[str], Curvature | None], None]


class Calibrator:
    """Does nothing until a model needs it.

    With `keeps`, Hessians that fit are gathered only once, so every call must be in one scope.
    """

    def __init__(
        self,
        backend: Backend,
        workload: Workload,
        on_progress: OnProgress = no_progress,
        saved: NoSavedWork | None = None,
        keeps: bool = False,
    ) -> None:
        self._backend = backend.with_coarse_linears()
        self._workload, self._master = workload, workload.master
        self._on_progress, self._saved, self._keeps = on_progress, saved or NoSavedWork(), keeps
        self._kept: list[Hessians] = []
        # A tied embedding is rounded first, but its Hessian takes a pass through every layer.
        self._rough_embedding: tuple[Array, Array] | None = None

    @cached_property
    def inputs(self) -> Array:
        """Gives token ids [windows, tokens], with any BOS."""
        master, calibration = self._master, self._workload.calibration
        if (tokens := calibration.tokens) is None:
            purpose, shape = "text to calibrate on", (calibration.windows, WINDOW)
            backend, on_progress = self._backend, self._on_progress
            tokens = sample_text(
                backend, master, calibration, purpose, shape, on_progress, self._saved
            )
        return with_prefix(tokens, calibration.prefix)

    @cached_property
    def _rooms(self) -> dict[str, Batch[Tensor]]:
        """Gives memory for every Hessian, or for none. Experts' would be larger than the model."""
        master, backend = self._master, self._backend
        names = (name for name in master.matrices if name not in self._only_looked_up)
        widths = {master.first_to_take(name): master.tensors[name].shape[1] for name in names}
        fit = sum(4 * width**2 for width in widths.values()) <= backend.spare_bytes
        if master.architecture.experts or not (self._keeps and fit):
            return {}
        return {name: empty_batch(backend, 1, width, width) for name, width in widths.items()}

    @property
    def _only_looked_up(self) -> list[str]:
        return [self._master.architecture.embedding] * (self._master.head == HEAD)

    def _gather(self, stage: str, gathering: Gathering, rough: bool) -> None:
        backend, master, gathered = self._backend, self._master, []
        backend.expect(CALIBRATION_SHAPES)
        # Sampling comes first, since it may need all the memory.
        inputs = self.inputs if self._workload.takes_tokens else None
        self._on_progress(stage, 0, len(gathering.names))

        def note_and_use(hessians: Hessians) -> None:
            gathered.append(hessians)
            use(hessians)

        use = gathering.use
        if self._rooms:
            gathering = Gathering({*master.matrices}, note_and_use, self._rooms)
        if inputs is None:
            gather_in_one_run(backend, self._workload, gathering)
        else:
            inputs = rough_windows(inputs, master.architecture) if rough else inputs
            gather_by_layer(backend, master, inputs, gathering)
        self._kept = gathered

    def _curvature(self, hessians: Hessians) -> Curvature:
        backend, sums = self._backend, hessians.sums
        if self._rooms:
            sums = Batch(backend.empty(*sums.shape))
            backend.copy(hessians.sums.whole, sums.whole)
        return Curvature.of(backend, sums, hessians.diagonals)

    def _for_each_batch(
        self,
        stage: str,
        names: Collection[str],
        task: Task,
        rough: bool = False,
        look: Look | None = None,
    ) -> None:
        """Runs the task for each batch that has any of `names`, on a few windows if `rough`."""
        done = 0

        def run(batch: list[str], curvature: Curvature | None) -> None:
            nonlocal done
            task(batch, curvature)
            done += sum(name in names for name in batch)
            self._on_progress(stage, done, len(names))

        def use(hessians: Hessians) -> None:
            if rough and hessians.takers == [[self._master.architecture.embedding]]:
                self._rough_embedding = self._backend.read(hessians.sums.whole), hessians.diagonals
            if batches := [batch for batch in hessians.takers if any(k in names for k in batch)]:
                # Experts' batches come from within a scope of varying sizes.
                with self._backend.scope(varying=False):
                    curvature = self._curvature(hessians)
                    for batch in batches:
                        run(batch, curvature)

        if not self._kept and any(name not in self._only_looked_up for name in names):
            self._gather(stage, Gathering(names, use, look=look), rough)
        else:
            for hessians in self._kept:
                use(hessians)
        for name in self._only_looked_up:
            if name in names:
                run([name], None)

    def rough_costs(self, names: Collection[str], search: OutlierSearch) -> dict[str, Costs]:
        """Gives these matrices' costs, and completes the search, in one pass over a few windows."""
        wanted = (name for name in names if name not in self._only_looked_up)
        found = {name: self._saved.recall(("costs", name)) for name in wanted}
        left = {name for name, costs in found.items() if costs is None}

        def study(batch: list[str], curvature: Curvature | None) -> None:
            assert curvature
            for member, name in enumerate(batch):
                costs = curvature.costs[member]
                if name in search.left:
                    search.study(name, costs)
                if name in left:
                    found[name] = both = np.array([costs.plain, costs.compensated])
                    self._saved.keep(("costs", name), both)

        self._for_each_batch("Calibrating", left | search.left, study, True, search.look)
        return {name: Costs(*both) for name, both in found.items() if both is not None}

    def round_all(
        self, models: Sequence[StoredModel], rounded: RoundedMatrices
    ) -> list[StoredModel]:
        """Gathers each Hessian once for them all. What `rounded` holds is not rounded again."""
        wanted: dict[str, list[Storage]] = {}
        for key in dict.fromkeys(
            key for model in models for key in model.needing_calibration.items()
        ):
            if key not in rounded:
                wanted.setdefault(key[0], []).append(key[1])

        with one_behind() as save:
            rounder = BatchRounder(self._backend, self._master, wanted, rounded.put, save)
            self._for_each_batch("Rounding", wanted, rounder.round)
        return [model.with_rounded(lambda *key: rounded.get(key)) for model in models]

    def _for_embedding(self, task: Task) -> None:
        backend, names = self._backend, [self._master.architecture.embedding]
        if self._rough_embedding is None:
            self._for_each_batch("Rounding the embedding", names, task, rough=True)
            return
        with backend.scope():
            sums, diagonals = self._rough_embedding
            task(names, Curvature.of(backend, Batch(backend.upload(sums)), diagonals))

    def round_in_order(self, model: StoredModel, saved: SavedMatrices) -> StoredModel:
        """Carries errors forward, so `saved` must hold only this very model's matrices.

        Its master may be a rescaling of the workload's.
        """
        embedding, needed = self._master.architecture.embedding, model.needing_calibration
        left = {name: [storage] for name, storage in needed.items() if (name, storage) not in saved}
        # Those of the present layer, which may not be on the disk yet.
        recent: dict[Key, Encoded] = {}
        with one_behind() as save:
            how = saved.put, save, recent, tries_wanted(self._master)
            rounder = BatchRounder(self._backend, model.master, left, *how)
            if embedding in left:
                self._for_embedding(rounder.round)
            if names := left.keys() - {embedding}:
                so_far = model.with_rounded(lambda *key: recent.get(key) or saved.get(key))
                in_order = InOrder(self._backend, so_far, self.inputs, names, rounder.round)
                self._backend.expect(CALIBRATION_SHAPES)
                depth = self._master.architecture.depth
                self._on_progress("Rounding", 0, depth)
                with closing(in_order.layers()) as layers:
                    for done in layers:
                        recent.clear()
                        self._on_progress("Rounding", done, depth)
        return model.with_rounded(lambda *key: saved.get(key))

    def round(self, model: StoredModel) -> StoredModel:
        return self.round_all([model], RoundedMatrices())[0]
