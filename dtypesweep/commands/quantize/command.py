"""Chooses a mix, rounds it, writes the file, and measures what was written."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from dtypesweep.arguments import option
from dtypesweep.backends.base import Backend
from dtypesweep.backends.select import BackendRequest
from dtypesweep.checkpoints.gguf.reader import read_gguf
from dtypesweep.commands.outcome import running
from dtypesweep.commands.quantize.job import QuantizeJob, require_room
from dtypesweep.commands.quantize.records import QuantizeReport
from dtypesweep.commands.sweep.records import Row
from dtypesweep.commands.sweep.rows import file_row, measured
from dtypesweep.errors import InputError
from dtypesweep.formats.codec import Encoded
from dtypesweep.formats.registry import find_dtype
from dtypesweep.measure import metrics
from dtypesweep.measure.evaluate import evaluator
from dtypesweep.measure.workload import Workload
from dtypesweep.models.stored import Recipe, StoredModel
from dtypesweep.rounding.calibrator import Calibrator
from dtypesweep.rounding.damage import predict_damage
from dtypesweep.rounding.mix import Mixes, search_smallest
from dtypesweep.rounding.progress import OnProgress
from dtypesweep.rounding.sampling import sample_text
from dtypesweep.rounding.spill import RoundedMatrices

_SCORED_SAMPLE_TOKENS = 4096
# The file stores −exp(A_log), whose rounding moves its KL a little from that of the mix in memory.
_KL_MARGIN = 0.999


def _with_scored_text(backend: Backend, workload: Workload, on_progress: OnProgress) -> Workload:
    if workload.has_text:
        return workload
    length, seed = workload.shape[1], workload.calibration.seed
    shape = max(2, _SCORED_SAMPLE_TOKENS // length), length
    tokens = sample_text(backend, workload.master, seed, "text to score", shape, on_progress)
    settings = workload.settings.copy()
    settings["text"], settings["windows"] = f"seed:{seed}", len(tokens)
    return replace(workload, inputs=tokens, settings=settings)


class _Quantizer:
    def __init__(
        self, backend: Backend, job: QuantizeJob, verify: str, on_progress: OnProgress
    ) -> None:
        self._backend, self._job, self._on_progress = backend, job, on_progress
        self.workload = workload = _with_scored_text(backend, job.workload, on_progress)
        self._calibrator = Calibrator(backend, job.master, workload.calibration, on_progress)
        self._rounded = RoundedMatrices()
        self._runner = evaluator(backend, workload, verify)
        self._runner.expect([])
        self.master_scores = self._runner.run_master()

    def _model(self, options: list[int]) -> StoredModel:
        chosen = zip(self._job.candidates.items(), options, strict=True)
        storages = {name: each[k] for (group, each), k in chosen for name in group}
        in_order = {name: storages[name] for name in self._job.master.matrices}
        return self._calibrator.round(StoredModel(self._job.master, in_order), self._rounded)

    def _mixes(self) -> Mixes:
        job = self._job
        workload = replace(self.workload, recipe=Recipe(job.master))
        candidates = {name: each for group, each in job.candidates.items() for name in group}
        damage = predict_damage(
            self._backend, workload, self._calibrator, candidates, self._on_progress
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
        job = self._job
        if all(len(storages) == 1 for storages in job.candidates.values()):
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

        require_room(path.parent, self._job.file.size(model.storages))
        self._job.file.write(path, model.storages, encode)

    def measure(self, path: Path) -> Row:
        """The `gguf` package decodes the file, so the row owes nothing to what was in memory."""
        self._on_progress("Reading the file back", 0, 1)
        goal, file = self._job.goal, read_gguf(path, self.workload.master)
        row = file_row(find_dtype(goal.dtype).name if goal.dtype else "mix", file)
        fallbacks = self.workload.recipe.model(goal.dtype or "float32").fallbacks
        evaluation = self._runner.run(StoredModel.unrounded(file.decoded))
        row = measured(row, self.workload, evaluation, self.master_scores)
        return replace(row, file=None, fallbacks=fallbacks)


def _run_command(job: QuantizeJob) -> list[str]:
    if not job.has_vocabulary:
        return ["llama-bench", "-m", str(job.path)]
    return ["llama-completion", "-m", str(job.path), "-p", "It was", "-n", "64"]


def _save(
    quantizer: _Quantizer, model: StoredModel, job: QuantizeJob, report: QuantizeReport
) -> None:
    """The file takes its name only once it has been measured and has passed."""
    target, max_kl = job.path.resolve(), job.goal.max_kl
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".dtypesweep-") as scratch:
        quantizer.write(model, draft := Path(scratch, "draft.gguf"))
        report.results.append(row := quantizer.measure(draft))
        if max_kl is not None and row.kl is not None and row.kl > max_kl:
            report.nearest_budget = {"max_kl": row.kl}
        if report.ok:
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
        settings={**job.workload.settings, "verify": verify},
        warnings=list(job.workload.warnings),
        budget=goal.budget,
    )
    if goal.max_size is not None and goal.max_size < (least := job.extreme_size(largest=False)):
        return replace(report, complete=True, nearest_budget={"max_size": least})
    with running(report, backend_request) as backend:
        if backend is None:
            return report
        quantizer = _Quantizer(backend, job, verify, on_progress)
        report.settings |= quantizer.workload.settings
        if quantizer.master_scores is not None:
            report.master_perplexity = metrics.perplexity(quantizer.master_scores)[0]
        if doubt := metrics.chance_warning(master, report.master_perplexity):
            report.warn(doubt)
        model = quantizer.choose()
        report.plan = {name: storage.dtype.name for name, storage in model.storages.items()}
        report.plan_bytes = {name: model.tensor_bytes(name) for name in report.plan}
        try:
            _save(quantizer, model, job, report)
        except OSError as error:
            raise InputError(f"{option('save')}: cannot write {job.path}: {error}") from error
    return report
