"""Chooses a mix, rounds it, writes the file, and measures what was written."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.select import BackendRequest
from dtypesweep.backends.vendors import VENDORS
from dtypesweep.commands.outcome import running
from dtypesweep.commands.quantize.candidates import bearing_inputs, formats_to_survey
from dtypesweep.commands.quantize.job import QuantizeJob
from dtypesweep.commands.quantize.records import QuantizeReport
from dtypesweep.commands.sweep.records import Row
from dtypesweep.commands.sweep.rows import measured
from dtypesweep.commands.sweep.subjects import file_subject
from dtypesweep.errors import InputError
from dtypesweep.files import drafting, require_room
from dtypesweep.formats.codec import Encoded
from dtypesweep.formats.registry import find_dtype
from dtypesweep.inputs.text import with_prefix
from dtypesweep.measure import metrics
from dtypesweep.measure.input_survey import SurveyedInputs, survey_inputs
from dtypesweep.measure.workload import Workload
from dtypesweep.models.stored import Recipe, StoredModel, fallbacks_of
from dtypesweep.rounding.calibrator import Calibrator
from dtypesweep.rounding.damage import predict_damage, probe_windows
from dtypesweep.rounding.mix import Mixes, search_smallest
from dtypesweep.rounding.progress import OnProgress
from dtypesweep.rounding.sampling import sample_text
from dtypesweep.rounding.spill import RoundedMatrices
from dtypesweep.runtimes import FLOAT32
from dtypesweep.spec.blocks import Attention

_SCORED_SAMPLE_TOKENS = 4096
# The file stores −exp(A_log), whose rounding moves its KL a little from that of the mix in memory.
_KL_MARGIN = 0.999


def _with_scored_text(backend: Backend, workload: Workload, on_progress: OnProgress) -> Workload:
    if workload.has_text:
        return workload
    length, calibration = workload.shape[1], workload.calibration
    shape = max(2, _SCORED_SAMPLE_TOKENS // length), length
    tokens = sample_text(backend, workload.master, calibration, "text to score", shape, on_progress)
    settings = workload.settings.copy()
    settings["text"], settings["windows"] = f"seed:{calibration.seed}", len(tokens)
    return replace(workload, inputs=tokens, settings=settings, prefix=calibration.prefix)


class _Quantizer:
    def __init__(
        self, backend: Backend, job: QuantizeJob, verify: str, on_progress: OnProgress
    ) -> None:
        self._backend, self.job, self._on_progress = backend, job, on_progress
        self.workload = workload = _with_scored_text(backend, job.workload, on_progress)
        self._master = job.writer.master
        # Calibration and probing see the master as the file holds it, with no overrides.
        self._as_stored = replace(workload, recipe=Recipe(self._master))
        self._calibrator = Calibrator(backend, self._as_stored, on_progress)
        self._rounded = RoundedMatrices()
        self._runner = workload.evaluator(backend, verify)
        self._runner.expect([])
        self.master_scores = self._runner.run_master()
        self._survey(with_prefix(workload.inputs, workload.prefix))
        # The mix may rest only on these, and never on the text that it is scored on.
        windows = probe_windows(self._calibrator.inputs) if self.job.has_choices else None
        self._calibration_inputs = {} if windows is None else self._survey(windows)

    def _survey(self, tokens: Array) -> dict[str, SurveyedInputs]:
        """Also drops each candidate that cannot bear its matrix's inputs."""
        job, master, runtime = self.job, self._master, self.job.runtime
        formats = formats_to_survey(runtime, job.candidates)
        if not (formats or master.architecture.blocks(Attention)):
            return {}
        self._on_progress("Surveying activations", 0, 1)
        survey = survey_inputs(self._backend, StoredModel.unrounded(master), tokens, formats)
        for layer, largest in survey.cached.items():
            if largest > runtime.largest_cached:
                raise InputError(
                    f"{master.source}: the keys or values of layer {layer}, of up to "
                    f"{largest:.3g}, overflow {runtime.name}'s cache, in any dtype"
                )
        self.job = replace(job, candidates=bearing_inputs(runtime, job.candidates, survey.inputs))
        return survey.inputs

    def _model(self, options: list[int]) -> StoredModel:
        job, master = self.job, self._master
        chosen = zip(job.candidates.items(), options, strict=True)
        by_name = {name: storages[k] for (group, storages), k in chosen for name in group}
        in_order = {name: by_name[name] for name in master.matrices}
        is_rounded = job.activations != FLOAT32
        formats = job.runtime.input_formats(master, in_order) if is_rounded else None
        model = StoredModel(master, in_order, activations=formats)
        return self._calibrator.round(model, self._rounded)

    def _mixes(self) -> Mixes:
        job = self.job
        candidates = {k: storages for group, storages in job.candidates.items() for k in group}
        surveyed = {} if job.activations == FLOAT32 else self._calibration_inputs
        formats = {name: [*map(job.runtime.input_format, candidates[name])] for name in surveyed}
        errors = {name: inputs.error_table(formats[name]) for name, inputs in surveyed.items()}
        damage = predict_damage(
            self._backend, self._as_stored, self._calibrator, candidates, errors, self._on_progress
        )
        damages = [np.sum([damage[name] for name in group], 0) for group in job.candidates]
        max_size = job.goal.max_size
        room = None if max_size is None else int(max_size) - job.writer.fixed_bytes
        return Mixes([*map(np.array, job.sizes())], damages, room)

    def _kl(self, options: list[int]) -> float:
        model = self._model(options)
        self._on_progress("Measuring a mix", 0, 1)
        kl = metrics.language_metrics(self._runner.run(model).scores, None).kl
        return np.inf if kl is None or np.isnan(kl) else kl

    def choose(self) -> StoredModel:
        job = self.job
        if not job.has_choices:
            return self._model([0] * len(job.candidates))
        mixes = self._mixes()
        if job.goal.max_kl is None:
            return self._model(mixes.options(mixes.largest))
        return self._model(search_smallest(mixes, _KL_MARGIN * job.goal.max_kl, self._kl))

    def write(self, model: StoredModel, path: Path) -> None:
        written: set[str] = set()

        def encode(name: str) -> Encoded:
            written.add(name)
            self._on_progress("Writing", len(written), len(model.storages))
            stored = model.matrix(name)
            return stored.rounded or self._backend.encode(stored.master, stored.storage)

        require_room(path.parent, self.job.writer.size(model.storages))
        self.job.writer.write(path, model.storages, encode)

    def measure(self, model: StoredModel, path: Path) -> Row:
        """The file is decoded anew, so the row owes nothing to what was in memory."""
        self._on_progress("Reading the file back", 0, 1)
        job, workload, dtype = self.job, self.workload, self.job.goal.dtype
        file = job.runtime.read_back(path, workload.master)
        subject = file_subject(find_dtype(dtype).name if dtype else "mix", file, job.activations)
        row = measured(subject.row, workload, self._runner.run(subject.model), self.master_scores)
        asked = workload.recipe.asked(dtype or "float32")
        chosen = (
            model.storages if dtype else {k: model.storages[k] for k in workload.recipe.overridden}
        )
        return replace(row, file=None, fallbacks=fallbacks_of(asked, chosen))


def _save(quantizer: _Quantizer, report: QuantizeReport) -> None:
    """The file takes its name only once it has been measured and has passed."""
    job, model, max_kl = quantizer.job, quantizer.choose(), quantizer.job.goal.max_kl
    report.plan = {name: storage.dtype.name for name, storage in model.storages.items()}
    report.plan_bytes = {name: model.tensor_bytes(name) for name in report.plan}
    with drafting(job.path) as (draft, publish):
        quantizer.write(model, draft)
        report.results.append(row := quantizer.measure(model, draft))
        if max_kl is not None and row.kl is not None and row.kl > max_kl:
            report.nearest_budget = {"max_kl": row.kl}
        if report.ok:
            job.runtime.require_destination(job.path)  # again, as the work may have taken hours
            publish()
            report.path = row.file = str(job.path)
            report.file_bytes, report.run_command = row.file_bytes, job.writer.run_command(job.path)


def quantize(
    job: QuantizeJob, backend_request: BackendRequest, verify: str, on_progress: OnProgress
) -> QuantizeReport:
    master, goal = job.workload.master, job.goal
    described = job.workload.described(activations=job.activations, verify=verify)
    report = QuantizeReport(**described, budget=goal.budget)
    if job.nearest_size:
        return replace(report, complete=True, nearest_budget=job.nearest_size)
    # To skip a GPU that was named would be to succeed with no file.
    if backend_request.backend in VENDORS:
        backend_request = replace(backend_request, require_gpu=True)
    with running(report, backend_request, job.workload.work) as backend:
        assert backend
        quantizer = _Quantizer(backend, job, verify, on_progress)
        report.settings |= quantizer.workload.settings
        report.nearest_budget = quantizer.job.nearest_size
        scores = quantizer.master_scores
        report.master_perplexity = metrics.master_perplexity(master, scores, report.warn)
        try:
            if not report.nearest_budget:
                _save(quantizer, report)
        except OSError as error:
            raise InputError(f"{option('save')}: cannot write {job.path}: {error}") from error
    return report
