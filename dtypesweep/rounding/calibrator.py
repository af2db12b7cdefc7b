"""Rounds a model's matrices by GPTQ, on one backend and one calibration."""

import itertools
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.calibration import Batch
from dtypesweep.backends.operators import Tensor
from dtypesweep.backends.shapes import CALIBRATION_SHAPES, EncodeShape, RoundColumnsShape
from dtypesweep.formats.codec import Encoded, storage_of
from dtypesweep.formats.storage import Storage
from dtypesweep.inputs.calibration import WINDOW, windows_wanted
from dtypesweep.inputs.text import with_prefix
from dtypesweep.measure.workload import Workload
from dtypesweep.models.stored import StoredModel
from dtypesweep.parallel import one_behind, thread_map
from dtypesweep.rounding.curvature import Curvature, empty_batch
from dtypesweep.rounding.gptq import round_compensated
from dtypesweep.rounding.hessians import Gathering, Hessians, gather_by_layer, gather_in_one_run
from dtypesweep.rounding.progress import OnProgress, no_progress
from dtypesweep.rounding.sampling import sample_text
from dtypesweep.rounding.saved_work import NoSavedWork, SavedMatrices
from dtypesweep.rounding.spill import RoundedMatrices
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.tensors import HEAD

# Takes the name of each member of a batch. An embedding that is only looked up has no curvature.
Task = Callable[[list[str], Curvature | None], None]


def calibration_shape(architecture: Architecture) -> tuple[int, int]:
    return windows_wanted(architecture), WINDOW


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
        self._backend, self._workload, self._master = backend, workload, workload.master
        self._on_progress, self.saved, self._keeps = on_progress, saved or NoSavedWork(), keeps
        self._kept: list[Hessians] = []

    @cached_property
    def inputs(self) -> Array:
        """Gives token ids [windows, tokens], with any BOS."""
        master, calibration = self._master, self._workload.calibration
        if (tokens := calibration.tokens) is None:
            purpose, shape = "text to calibrate on", calibration_shape(master.architecture)
            backend, on_progress = self._backend, self._on_progress
            tokens = sample_text(
                backend, master, calibration, purpose, shape, on_progress, self.saved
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

    def _gather(self, names: Collection[str], use: Callable[[Hessians], None], stride: int) -> None:
        backend, master, gathered = self._backend, self._master, []
        backend.expect(CALIBRATION_SHAPES)
        # Sampling comes first, since it may need all the memory.
        inputs = self.inputs[::stride] if self._workload.takes_tokens else None

        def note_and_use(hessians: Hessians) -> None:
            gathered.append(hessians)
            use(hessians)

        gathering = Gathering(names, use, {})
        if self._rooms:
            gathering = Gathering({*master.matrices}, note_and_use, self._rooms)
        if inputs is None:
            gather_in_one_run(backend, self._workload, gathering)
        else:
            gather_by_layer(backend, master, inputs, gathering)
        self._kept = gathered

    def _curvature(self, hessians: Hessians) -> Curvature:
        backend, sums = self._backend, hessians.sums
        if self._rooms:
            sums = Batch(backend.empty(*sums.shape))
            backend.copy(hessians.sums.whole, sums.whole)
        return Curvature.of(backend, sums, hessians.diagonals)

    def for_each_batch(
        self, stage: str, names: Collection[str], task: Task, stride: int = 1
    ) -> None:
        """Runs the task for each batch that has any of `names`, on one window in `stride`."""
        done = 0

        def run(batch: list[str], curvature: Curvature | None) -> None:
            nonlocal done
            task(batch, curvature)
            done += sum(name in names for name in batch)
            self._on_progress(stage, done, len(names))

        def use(hessians: Hessians) -> None:
            if batches := [batch for batch in hessians.takers if any(k in names for k in batch)]:
                # Experts' batches come from within a scope of varying sizes.
                with self._backend.scope(varying=False):
                    curvature = self._curvature(hessians)
                    for batch in batches:
                        run(batch, curvature)

        if names:
            self._on_progress(stage, 0, len(names))
        if not self._kept and any(name not in self._only_looked_up for name in names):
            self._gather(names, use, stride)
        else:
            for hessians in self._kept:
                use(hessians)
        for name in self._only_looked_up:
            if name in names:
                run([name], None)

    def _round(
        self, names: list[str], storage: Storage, curvature: Curvature | None
    ) -> list[Encoded]:
        sources = [self._master.tensors[name] for name in names]
        if curvature is None:
            return [self._backend.encode(source, storage) for source in sources]
        return round_compensated(self._backend, sources, storage, curvature)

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
        for storage in dict.fromkeys(itertools.chain(*wanted.values())):
            self._backend.expect([EncodeShape(storage), RoundColumnsShape(storage)])

        def put(entry: tuple[str, Encoded]) -> None:
            rounded.put((entry[0], storage_of(entry[1])), entry[1])

        def round_batch(names: list[str], curvature: Curvature | None) -> None:
            first = 0
            for storages, alike in itertools.groupby(names, wanted.get):
                members = slice(first, first := first + len([*alike]))
                for storage in storages or ():
                    own = curvature and curvature.members(members)
                    results = self._round(names[members], storage, own)
                    save(partial(thread_map, put, [*zip(names[members], results, strict=True)]))

        with one_behind() as save:
            self.for_each_batch("Rounding", wanted, round_batch)
        return [model.with_rounded(lambda *key: rounded.get(key)) for model in models]

    def round(self, model: StoredModel) -> StoredModel:
        return self.round_all([model], RoundedMatrices())[0]
