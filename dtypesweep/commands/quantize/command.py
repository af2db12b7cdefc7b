"""Chooses a mix, rounds it, writes the file, and measures what was written."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.select import BackendRequest
from dtypesweep.backends.vendors import VENDORS
from dtypesweep.checkpoints.gguf.activations import input_format, input_formats
from dtypesweep.checkpoints.gguf.reader import read_gguf
from dtypesweep.commands.outcome import running
from dtypesweep.commands.quantize.candidates import bearing_inputs, formats_to_survey
from dtypesweep.commands.quantize.destination import require_replaceable, require_room
from dtypesweep.commands.quantize.job import QuantizeJob
from dtypesweep.commands.quantize.records import QuantizeReport
from dtypesweep.commands.sweep.records import Row
from dtypesweep.commands.sweep.rows import measured
from dtypesweep.commands.sweep.subjects import file_subject
from dtypesweep.errors import InputError
from dtypesweep.formats.activations import LLAMA_CPP
from dtypesweep.formats.codec import Encoded
from dtypesweep.formats.registry import find_dtype
from dtypesweep.inputs.text import with_prefix
from dtypesweep.measure import metrics
from dtypesweep.measure.evaluate import evaluator
from dtypesweep.measure.input_survey import LARGEST_FLOAT16, SurveyedInputs, survey_inputs
from dtypesweep.measure.workload import Workload
from dtypesweep.models.stored import Recipe, StoredModel, fallbacks_of
from dtypesweep.rounding.calibrator import Calibrator
from dtypesweep.rounding.damage import predict_damage, probe_windows
from dtypesweep.rounding.mix import Mixes, search_smallest
from dtypesweep.rounding.progress import OnProgress
from dtypesweep.rounding.sampling import sample_text
from dtypesweep.rounding.spill import RoundedMatrices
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
        self._calibrator = Calibrator(backend, job.master, workload.calibration, on_progress)
        self._rounded = RoundedMatrices()
        self._runner = evaluator(backend, workload, verify)
        self._runner.expect([])
        self.master_scores = self._runner.run_master()
        self._survey(with_prefix(workload.inputs, workload.prefix))
        # The mix may rest only on these, and never on the text that it is scored on.
        self._calibration_inputs = (
            self._survey(probe_windows(self._calibrator.inputs)) if self.job.has_choices else {}
        )

    def _survey(self, tokens: Array) -> dict[str, SurveyedInputs]:
        """Also drops each candidate that cannot bear its matrix's inputs."""
        master, formats = self.job.master, formats_to_survey(self.job.candidates)
        if not (formats or master.architecture.blocks(Attention)):
            return {}
        self._on_progress("Surveying activations", 0, 1)
        survey = survey_inputs(self._backend, StoredModel.unrounded(master), tokens, formats)
        for layer, largest in survey.cached.items():
            if largest > LARGEST_FLOAT16:
                raise InputError(
                    f"{master.source}: the keys or values of layer {layer}, of up to "
                    f"{largest:.3g}, overflow llama.cpp's float16 cache, in any dtype"
                )
        self.job = replace(self.job, candidates=bearing_inputs(self.job.candidates, survey.inputs))
        return survey.inputs

    def _model(self, options: list[int]) -> StoredModel:
        chosen = zip(self.job.candidates.items(), options, strict=True)
        storages = {name: each[k] for (group, each), k in chosen for name in group}
        in_order = {name: storages[name] for name in self.job.master.matrices}
        formats = (
            input_formats(self.job.master, in_order) if self.job.activations == LLAMA_CPP else None
        )
        model = StoredModel(self.job.master, in_order, activations=formats)
        return self._calibrator.round(model, self._rounded)

    def _mixes(self) -> Mixes:
        job = self.job
        workload = replace(self.workload, recipe=Recipe(job.master))
        candidates = {name: each for group, each in job.candidates.items() for name in group}
        surveyed = self._calibration_inputs if job.activations == LLAMA_CPP else {}
        input_errors = {
            name: inputs.error_table([*map(input_format, candidates[name])])
            for name, inputs in surveyed.items()
        }
        damage = predict_damage(
            self._backend, workload, self._calibrator, candidates, input_errors, self._on_progress
        )
        damages = [np.sum([damage[name] for name in group], 0) for group in job.candidates]
        room = None if job.goal.max_size is None else int(job.goal.max_size) - job.file.fixed_bytes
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
            return model.matrix(name).encode()

        require_room(path.parent, self.job.file.size(model.storages))
        self.job.file.write(path, model.storages, encode)

    def measure(self, model: StoredModel, path: Path) -> Row:
        """The `gguf` package decodes the file, so the row owes nothing to what was in memory."""
        self._on_progress("Reading the file back", 0, 1)
        dtype, file = self.job.goal.dtype, read_gguf(path, self.workload.master)
        subject = file_subject(
            find_dtype(dtype).name if dtype else "mix", file, self.job.activations
        )
        row = measured(
            subject.row, self.workload, self._runner.run(subject.model), self.master_scores
        )
        asked = self.workload.recipe.asked(dtype or "float32")
        chosen = (
            model.storages if dtype else {k: model.storages[k] for k in self.workload.recipe.held}
        )
        return replace(row, file=None, fallbacks=fallbacks_of(asked, chosen))


def _run_command(job: QuantizeJob) -> list[str]:
    if job.workload.tokenizer is None:
        return ["llama-bench", "-m", str(job.path)]
    return ["llama-completion", "-m", str(job.path), "-p", "It was", "-n", "64"]


def _save(quantizer: _Quantizer, report: QuantizeReport) -> None:
    """The file takes its name only once it has been measured and has passed."""
    job, model = quantizer.job, quantizer.choose()
    report.plan = {name: storage.dtype.name for name, storage in model.storages.items()}
    report.plan_bytes = {name: model.tensor_bytes(name) for name in report.plan}
    target, max_kl = job.path.resolve(), job.goal.max_kl
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".dtypesweep-") as scratch:
        quantizer.write(model, draft := Path(scratch, "draft.gguf"))
        report.results.append(row := quantizer.measure(model, draft))
        if max_kl is not None and row.kl is not None and row.kl > max_kl:
            report.nearest_budget = {"max_kl": row.kl}
        if report.ok:
            require_replaceable(target)  # again, since the work may have taken hours
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
            report.path = row.file = str(job.path)
            report.file_bytes, report.run_command = row.file_bytes, _run_command(job)


def quantize(
    job: QuantizeJob, backend_request: BackendRequest, verify: str, on_progress: OnProgress
) -> QuantizeReport:
    master, goal = job.workload.master, job.goal
    report = QuantizeReport(
        source=master.source,
        settings={**job.workload.settings, "activations": job.activations, "verify": verify},
        warnings=list(job.workload.warnings),
        budget=goal.budget,
    )
    if job.nearest_size:
        return replace(report, complete=True, nearest_budget=job.nearest_size)
    # To skip a GPU that was named would be to succeed with no file.
    if backend_request.backend in VENDORS:
        backend_request = replace(backend_request, require_gpu=True)
    with running(report, backend_request) as backend:
        assert backend
        quantizer = _Quantizer(backend, job, verify, on_progress)
        report.settings |= quantizer.workload.settings
        report.nearest_budget = quantizer.job.nearest_size
        if quantizer.master_scores is not None:
            report.master_perplexity = metrics.perplexity(quantizer.master_scores)[0]
        if doubt := metrics.chance_warning(master, report.master_perplexity):
            report.warn(doubt)
        try:
            if not report.nearest_budget:
                _save(quantizer, report)
        except OSError as error:
            raise InputError(f"{option('save')}: cannot write {job.path}: {error}") from error
    return report
