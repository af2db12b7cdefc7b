"""Makes each of the goal's files, and keeps the work so far if it is stopped."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dtypesweep.arguments import option
from dtypesweep.backends.base import Backend
from dtypesweep.backends.select import BackendRequest
from dtypesweep.backends.source import python_digest, sources_digest
from dtypesweep.backends.vendors import VENDORS
from dtypesweep.commands.outcome import running
from dtypesweep.commands.quantize.job import QuantizeJob, Refusal, blank_report
from dtypesweep.commands.quantize.quantizer import Quantizer, sampling_plan
from dtypesweep.commands.quantize.records import FileOutcome, KeptWork, QuantizeReport
from dtypesweep.errors import InputError
from dtypesweep.measure import metrics
from dtypesweep.models.stored import StoredModel
from dtypesweep.rounding.progress import OnProgress
from dtypesweep.rounding.saved_work import SavedWork, bytes_in


def _context(job: QuantizeJob, backend: Backend, report: QuantizeReport) -> object:
    """Gives all that the steps' results depend on, down to the code that computes them."""
    tokenizer, place = job.workload.tokenizer, (report.device, backend.kernels, report.versions)
    settings = job.workload.settings, job.workload.calibration.token_count
    inputs = *settings, job.workload.batch, tokenizer and sorted(tokenizer.ends)
    # This also refuses a model that is too large to sample from, before any work.
    sampling = job.samples_text and sampling_plan(backend, job.workload)
    return job.runtime.name, sampling, *inputs, *place, python_digest(), sources_digest()


def _paths(job: QuantizeJob, models: list[StoredModel]) -> list[Path]:
    """Two mixes whose sizes round alike get further digits, and at last their place in the list."""
    if not job.goal.is_ladder:
        return [job.path]
    owners: dict[str, StoredModel] = {}
    paths = []
    for place, model in enumerate(models, 1):
        bits = job.writer.bits_per_weight(model.storages)
        labels = [f"{bits:.{digits}f}" for digits in (2, 3, 4)]
        for label in *labels, f"{labels[-1]}.{place}":
            name = job.writer.file_name(model.storages, label)
            if owners.setdefault(name, model).storages == model.storages:
                break
        paths.append(job.path / name)
    return paths


def _save(
    quantizer: Quantizer,
    model: StoredModel,
    path: Path,
    file: FileOutcome,
    report: QuantizeReport,
    saved: SavedWork,
) -> None:
    """The file takes its name only once it has been measured and has passed."""
    job, writer, storages = quantizer.job, quantizer.job.writer, model.storages
    for name, storage in storages.items():
        file.plan[name] = storage.dtype.name
        file.plan_bytes[name] = writer.matrix_bytes(name, storage)
        if storage.scale and not storage.scaling.fixed_group(storage.element):
            file.plan_scales[name] = storage.scale
    file.budgeted_bits = writer.bits_per_weight(storages)
    file.draft_bytes = writer.draft_bytes(storages)
    draft_name = path.resolve().name if job.runtime.saves_folder else path.name
    with saved.drafts() as drafts:
        written = quantizer.write(model, drafts / draft_name)
        report.results.append(row := quantizer.measure(model, written[0]))
        if (row.kl or 0) > file.budget.get("max_kl", math.inf):
            file.nearest_budget = report.nearest_budget = {"max_kl": row.kl or 0}
        if file.nearest_budget or row.status in ("fail", "error"):
            return
        parts = job.runtime.publish(written, path)
    file.path = row.file = str(parts[0])
    file.parts, file.file_bytes = [*map(str, parts)], row.file_bytes
    file.run_command = writer.run_command(parts[0], storages)
    file.support = writer.support(parts[0], storages)
    report.path = str(job.path) if job.goal.is_ladder else file.path


@contextmanager
def _keeping_work(job: QuantizeJob, report: QuantizeReport) -> Iterator[None]:
    """Removes the work folder once the run is over, and otherwise says where it is."""
    try:
        yield
    except InputError as error:
        if size := bytes_in(job.work_folder):
            raise InputError(f"{error}. {KeptWork(str(job.work_folder), size)}") from error
        raise
    finally:
        if report.complete:
            shutil.rmtree(job.work_folder, ignore_errors=True)
        elif size := bytes_in(job.work_folder):
            report.saved_work = KeptWork(str(job.work_folder), size)


def quantize(
    job: QuantizeJob | Refusal,
    backend_request: BackendRequest,
    verify: str,
    on_progress: OnProgress,
) -> QuantizeReport:
    if isinstance(job, Refusal):
        return job.report
    tokens = job.workload.calibration.token_count
    described = job.workload.described(
        activations=job.activations, verify=verify, calibration_tokens=tokens
    )
    report = blank_report(job.goal, job.sizes, runtime=job.runtime.name, **described)
    if nearest := job.sizes.nearest(job.goal):
        return replace(report, complete=True, nearest_budget=nearest)
    # To skip a GPU that was named would be to succeed with no file.
    if backend_request.backend in VENDORS:
        backend_request = replace(backend_request, require_gpu=True)
    with _keeping_work(job, report), running(report, backend_request, job.workload.work) as backend:
        assert backend
        saved = SavedWork(job.work_folder, _context(job, backend, report))
        quantizer = Quantizer(backend, job, verify, on_progress, saved)
        report.settings |= quantizer.workload.settings
        report.rescaled = quantizer.job.writer is not job.writer
        report.nearest_budget = quantizer.job.sizes.nearest(job.goal)
        master, scores = job.workload.master, quantizer.master_scores
        report.master_perplexity = metrics.master_perplexity(master, scores, report.warn)
        models = [] if report.nearest_budget else quantizer.choose()
        files = report.files or [report]
        for model, path, file in zip(models, _paths(job, models), files, strict=False):
            try:
                _save(quantizer, model, path, file, report, saved)
            except OSError as error:
                raise InputError(f"{option('save')}: cannot write {path}: {error}") from error
    return report
