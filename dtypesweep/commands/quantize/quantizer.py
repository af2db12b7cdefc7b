"""Chooses mixes, rounds them, writes a file, and measures what was written."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.shapes import CALIBRATION_SHAPES, EncodeShape
from dtypesweep.commands.quantize.candidates import (
    bearing_inputs,
    formats_to_survey,
    typical_roundings,
)
from dtypesweep.commands.quantize.goal import Limit
from dtypesweep.commands.quantize.job import QuantizeJob
from dtypesweep.commands.sweep.records import Row
from dtypesweep.commands.sweep.rows import measured
from dtypesweep.commands.sweep.subjects import file_subject
from dtypesweep.errors import InputError
from dtypesweep.files import require_room
from dtypesweep.formats.codec import Encoded
from dtypesweep.formats.storage import Storage
from dtypesweep.inputs.calibration import WINDOW
from dtypesweep.inputs.text import with_prefix
from dtypesweep.measure import metrics
from dtypesweep.measure.input_survey import SurveyedInputs, survey_inputs
from dtypesweep.measure.workload import Workload
from dtypesweep.models.stored import Recipe, StoredModel, fallbacks_of
from dtypesweep.parallel import thread_map
from dtypesweep.rounding.calibrator import Calibrator
from dtypesweep.rounding.costs import Costs
from dtypesweep.rounding.damage import predict_damage, studied_matrices
from dtypesweep.rounding.mix import Mixes, search_smallest
from dtypesweep.rounding.outliers import OutlierSearch
from dtypesweep.rounding.probes import probe_windows
from dtypesweep.rounding.progress import OnProgress
from dtypesweep.rounding.sampling import sample_text, sampled_batches, sampled_model
from dtypesweep.rounding.saved_work import SavedMatrices, SavedWork
from dtypesweep.runtimes import FLOAT32
from dtypesweep.spec.blocks import Attention
from dtypesweep.spec.master import MasterTensor
from dtypesweep.spec.rescaling import column_factors, rescaled

_SCORED_SAMPLE_TOKENS = 4096
# The file stores −exp(A_log), whose rounding moves its KL a little from that of the mix in memory.
_KL_MARGIN = 0.999
# A type that takes twice as long to decode must do 7% less damage.
_SLOWNESS_POWER = 0.1


def _scored_shape(workload: Workload) -> tuple[int, int]:
    return max(2, _SCORED_SAMPLE_TOKENS // workload.shape[1]), workload.shape[1]


def sampling_plan(backend: Backend, workload: Workload) -> object:
    """Gives all that a backend's free memory decides about the sampled texts."""
    model, prefix = sampled_model(backend, workload.master), len(workload.calibration.prefix)
    shapes = _scored_shape(workload), (workload.calibration.windows, WINDOW)
    return model.storages, [
        sampled_batches(backend, model, count, prefix + length) for count, length in shapes
    ]


def _with_scored_text(
    backend: Backend, workload: Workload, on_progress: OnProgress, saved: SavedWork
) -> Workload:
    if workload.has_text:
        return workload
    shape, calibration = _scored_shape(workload), workload.calibration
    tokens = sample_text(
        backend, workload.master, calibration, "text to score", shape, on_progress, saved
    )
    settings = workload.settings.copy()
    settings["text"], settings["windows"] = f"seed:{calibration.seed}", len(tokens)
    return replace(workload, inputs=tokens, settings=settings, prefix=calibration.prefix)


class Quantizer:
    def __init__(
        self,
        backend: Backend,
        job: QuantizeJob,
        verify: str,
        on_progress: OnProgress,
        saved: SavedWork,
    ) -> None:
        self._backend, self.job, self._on_progress = backend, job, on_progress
        self.workload = workload = _with_scored_text(backend, job.workload, on_progress, saved)
        self._master = job.writer.master
        # Calibration and probing see the master as the file holds it, with no overrides.
        as_stored = replace(workload, recipe=Recipe(self._master))
        self._calibrator = Calibrator(backend, as_stored, on_progress, saved)
        self._saved = saved
        self._runner = workload.evaluator(backend, verify)
        self._runner.expect([])
        storages = dict.fromkeys(itertools.chain(*job.candidates.values()))
        backend.expect([*map(EncodeShape, storages), *CALIBRATION_SHAPES])
        self.master_scores = self._runner.run_master()
        self._costs = self._calibrate()
        self._survey(with_prefix(workload.inputs, workload.prefix))
        # The mix may rest only on these, and never on the text that it is scored on.
        windows = probe_windows(self._calibrator.inputs) if self.job.has_choices else None
        self._calibration_inputs = {} if windows is None else self._survey(windows)

    def _calibrate(self) -> dict[str, Costs]:
        """Moves the outliers, and gives the costs that the mix will need."""
        job, master = self.job, self._master
        typical = typical_roundings(job.writer, job.candidates, job.activations != FLOAT32)
        search = OutlierSearch(self._backend, master, typical if job.rescale else {}, self._saved)
        # A tied embedding's Hessian is then at hand when it is rounded.
        needed = [master.head] * (master.architecture.tied and master.head in typical)
        names = studied_matrices(master) if job.has_choices else needed
        costs = self._calibrator.rough_costs(names, search)
        if not (factors := search.factors(job.writer.as_written)):
            return costs
        self.job = replace(job, writer=job.writer.with_master(rescaled(master, factors)))
        self._master = self.job.writer.master
        # All that is saved from here on depends on what the factors were chosen for.
        self._saved = self._saved.part(typical)
        scaled = column_factors(master.architecture, factors)
        return costs | {k: costs[k].with_scaled_columns(scaled[k]) for k in costs if k in scaled}

    def _survey(self, tokens: Array) -> dict[str, SurveyedInputs]:
        """Also drops each candidate that cannot bear its matrix's inputs."""
        job, master, runtime = self.job, self._master, self.job.runtime
        formats = formats_to_survey(job.writer, job.candidates)
        if not (formats or master.architecture.blocks(Attention)):
            return {}
        self._on_progress("Surveying activations", 0, 1)
        survey = survey_inputs(self._backend, StoredModel.unrounded(master), tokens, formats)
        for layer, largest in survey.cached.items():
            if largest > job.writer.largest_cached:
                raise InputError(
                    f"{master.source}: the keys or values of layer {layer}, of up to "
                    f"{largest:.3g}, overflow {runtime.name}'s cache, in any dtype"
                )
        self.job = replace(
            job, candidates=bearing_inputs(runtime, job.writer, job.candidates, survey.inputs)
        )
        return survey.inputs

    def _model(self, options: list[int]) -> StoredModel:
        job, master = self.job, self._master
        chosen = zip(job.candidates.items(), options, strict=True)
        by_name = {name: storages[k] for (group, storages), k in chosen for name in group}
        in_order = {name: by_name[name] for name in master.matrices}
        rounded = {} if job.activations == FLOAT32 else in_order
        formats = {k: kind for k in rounded if (kind := job.writer.input_format(rounded[k]))}
        return StoredModel(master, in_order, activations=formats)

    def _damages(self) -> list[Array]:
        """Gives each group's damage in each of its candidates, with a little more for slowness."""
        job = self.job
        candidates = {k: storages for group, storages in job.candidates.items() for k in group}
        inputs = {} if job.activations == FLOAT32 else self._calibration_inputs
        surveyed = {name: inputs[name] for name in studied_matrices(self._master) if name in inputs}
        formats = {name: [*map(job.writer.input_format, candidates[name])] for name in surveyed}
        errors = {name: surveyed[name].error_table(formats[name]) for name in surveyed}
        known = self._master, self._calibrator.inputs, self._costs, candidates, errors
        backend = self._backend.with_coarse_linears()
        damage = predict_damage(backend, *known, self._on_progress, self._saved)
        return [
            np.sum([damage[name] for name in group], 0)
            * np.power([*map(job.writer.decoding_time, storages)], _SLOWNESS_POWER)
            for group, storages in job.candidates.items()
        ]

    def _mix(self, options: list[int]) -> object:
        """Says what a mix is, to the saved work."""
        storages = self._model(options).storages.values()
        return self.job.activations, [(s.dtype.name, s.scale) for s in storages]

    def _rounded(self, options: list[int]) -> StoredModel:
        saved = SavedMatrices(self._saved, self._mix(options))
        return self._calibrator.round_in_order(self._model(options), saved)

    def _kl(self, options: list[int]) -> float:
        if (known := self._saved.recall(step := ("KL", self._mix(options)))) is not None:
            return float(known)
        model = self._rounded(options)
        self._on_progress("Measuring a mix", 0, 1)
        kl = metrics.language_metrics(self._runner.run(model).scores, None).kl
        kl = np.inf if kl is None or np.isnan(kl) else kl
        self._saved.keep(step, np.array(kl))
        return kl

    def _smallest(self, mixes: Mixes, most_kl: float, chosen: list[list[int]]) -> list[int]:
        """Each try takes a file's room on the disk, so only the last that passed is kept."""
        passed: list[int] | None = None

        def measure(options: list[int]) -> float:
            nonlocal passed
            kl = self._kl(options)
            passed, beaten = (options, passed) if kl <= most_kl else (passed, options)
            if beaten and beaten not in chosen:
                SavedMatrices(self._saved, self._mix(beaten)).discard()
            return kl

        return search_smallest(mixes, most_kl, measure)

    def _best(self, damages: list[Array], limit: Limit, chosen: list[list[int]]) -> list[int]:
        sizes = self.job.sizes
        allowed = sizes.allowed(limit)
        room = None if allowed is None else int(allowed) - self.job.writer.fixed_bytes
        mixes = Mixes([*map(np.array, sizes.by_group())], damages, room)
        if limit.kl is None:
            return mixes.options(mixes.largest)
        return self._smallest(mixes, _KL_MARGIN * limit.kl, chosen)

    def choose(self) -> list[StoredModel]:
        """Gives a rounded model for each of the goal's limits."""
        job, chosen = self.job, list[list[int]]()
        if not job.has_choices:
            return [self._rounded([0] * len(job.candidates))] * len(job.goal.limits)
        damages = self._damages()
        for limit in job.goal.limits:
            chosen.append(self._best(damages, limit, chosen))
        return [*map(self._rounded, chosen)]

    def write(self, model: StoredModel, path: Path) -> list[Path]:
        written: set[str] = set()

        def encode(tensors: list[MasterTensor], storage: Storage) -> list[Encoded]:
            names = [tensor.name for tensor in tensors if tensor.name in model.storages]
            written.update(names)
            self._on_progress("Writing", len(written), len(model.storages))
            rounded = dict(
                zip(names, thread_map(lambda k: model.matrix(k).rounded, names), strict=True)
            )
            return [rounded.get(t.name) or self._backend.encode(t, storage) for t in tensors]

        require_room(path.parent, self.job.writer.size(model.storages))
        return self.job.writer.write(path, model.storages, encode)

    def measure(self, model: StoredModel, path: Path) -> Row:
        """The file is decoded anew, so the row owes nothing to what was in memory."""
        self._on_progress("Reading the file back", 0, 1)
        job, workload, dtype = self.job, self.workload, self.job.goal.dtype
        file = job.runtime.read_back(path, workload.master)
        name = job.goal.dtype_name or "mix"
        subject = file_subject(name, file, job.runtime.name, job.activations == FLOAT32)
        row = measured(subject.row, workload, self._runner.run(subject.model), self.master_scores)
        asked = workload.recipe.asked(dtype or "float32")
        named = job.writer.budgeted if dtype else workload.recipe.overridden
        chosen = {name: model.storages[name] for name in named}
        return replace(row, file=None, fallbacks=fallbacks_of(asked, chosen))
