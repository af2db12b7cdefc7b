"""Runs a workload in each dtype, and decides among the rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dtypesweep.arguments import option
from dtypesweep.backends.base import Backend
from dtypesweep.backends.select import BackendRequest
from dtypesweep.commands.outcome import ROW_ERRORS, describe_error, running
from dtypesweep.commands.sweep.budget import (
    Budget,
    doubts,
    mark_frontier,
    recommend,
)
from dtypesweep.commands.sweep.records import Report, Row
from dtypesweep.commands.sweep.rows import file_row, measured, sized_row
from dtypesweep.errors import InputError
from dtypesweep.formats.registry import DType
from dtypesweep.measure import metrics
from dtypesweep.measure.evaluate import evaluator
from dtypesweep.measure.workload import (
    PathLike,
    Workload,
    WorkloadRequest,
)
from dtypesweep.models.stored import StoredModel
from dtypesweep.rounding.calibrator import Calibrator
from dtypesweep.spec.master import Master
from dtypesweep.verify.sample import MODES

if TYPE_CHECKING:
    from dtypesweep.checkpoints.gguf.reader import GgufModel


def read_files(paths: Iterable[PathLike], master: Master) -> dict[str, "GgufModel"]:
    """Reads `--gguf`. A row is named after its file, or its whole path where two are alike."""
    if not (named := [*dict.fromkeys(map(Path, paths))]):
        return {}
    from dtypesweep.checkpoints.gguf.reader import read_gguf, require_same_weights

    names, files = Counter(path.name for path in named), {}
    for path in named:
        files[path.name if names[path.name] == 1 else str(path)] = file = read_gguf(path, master)
        require_same_weights(file, master)
    return files


def _rows(
    backend: Backend,
    workload: Workload,
    dtypes: list[DType],
    files: Mapping[str, "GgufModel"],
    verify: str,
    report: Report,
) -> Iterable[Row]:
    recipe, runner = workload.recipe, evaluator(backend, workload, verify)
    calibrator = Calibrator(backend, workload.master, workload.calibration)
    subjects = [(sized_row(recipe, dtype), recipe.model(dtype)) for dtype in dtypes]
    subjects += [
        (file_row(k, file), StoredModel.unrounded(file.decoded)) for k, file in files.items()
    ]
    master_error = master_scores = None
    try:
        runner.expect(model for _, model in subjects)
        if (master_scores := runner.run_master()) is not None:
            report.master_perplexity = metrics.perplexity(master_scores)[0]
    except ROW_ERRORS as error:
        master_error = f"with the master weights: {describe_error(error)}"
    for row, model in subjects:
        if master_error:
            yield replace(row, status="error", message=master_error)
            continue
        try:
            backend.trim()
            row = measured(row, workload, runner.run(calibrator.round(model)), master_scores)
        except ROW_ERRORS as error:
            row = replace(row, status="error", message=describe_error(error))
        yield row


def _decide(report: Report, workload: Workload, budget: Budget) -> None:
    master, perplexity = workload.master, report.master_perplexity
    if perplexity is None:
        return
    mark_frontier(report.results)
    if doubt := metrics.chance_warning(master, perplexity):
        report.warn(doubt)
        report.master_is_chance = True
    elif budget.limits and report.complete:
        report.recommended = recommend(report.results, budget, perplexity)
        for row in report.results:
            if row.dtype == report.recommended:
                report.recommended_options = _options(workload, row)
        for message in doubts(report.results, budget, report.recommended):
            report.warn(message)


def _options(workload: Workload, row: Row) -> list[str]:
    if row.file:
        return ["--gguf", row.file]
    recipe, dtype, calibration = workload.recipe, row.dtype, workload.calibration
    options = ["--dtype", dtype]
    if any(storage.scale for storage in recipe.model(dtype).storages.values()):
        options += ["--scale", recipe.scale, "--fit", recipe.fit]
        if recipe.fit == "gptq":
            options += (
                ["--calibration", calibration.source]
                if calibration.source
                else ["--seed", str(calibration.seed)]
            )
    for pattern, held in recipe.overrides:
        options += ["--set", f"{pattern}={held}"]
    return options


def check_budget(budget: Budget, request: WorkloadRequest, verify: str) -> None:
    if verify not in MODES:
        raise InputError(f"verify must be sample, full or off, not {verify!r}")
    for name in budget.limits:
        if request.text is None:
            raise InputError(f"{option(name)} needs {option('text')}, to measure quality on")
        if verify == "off":
            raise InputError(f"{option(name)} needs rows that are verified")


def run_sweep(
    workload: Workload,
    dtypes: list[DType],
    files: Mapping[str, "GgufModel"],
    backend_request: BackendRequest,
    verify: str,
    budget: Budget,
    on_row: Callable[[Row], None] | None = None,
) -> Report:
    report = Report(
        source=workload.master.source,
        settings={**workload.settings, "verify": verify},
        warnings=list(workload.warnings),
        budget=budget.limits,
    )
    with running(report, backend_request) as backend:
        for row in _rows(backend, workload, dtypes, files, verify, report) if backend else ():
            report.results.append(row)
            if on_row:
                on_row(row)
    _decide(report, workload, budget)
    return report
