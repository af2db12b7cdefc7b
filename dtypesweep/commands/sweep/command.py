"""Runs a workload in each dtype, and decides among the rows."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, replace

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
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
from dtypesweep.errors import InputError
from dtypesweep.formats.registry import DType
from dtypesweep.measure import metrics
from dtypesweep.measure.evaluate import Evaluation, evaluator
from dtypesweep.measure.workload import (
    Workload,
    WorkloadRequest,
)
from dtypesweep.models.stored import Recipe
from dtypesweep.verify.sample import MODES


def sized_row(recipe: Recipe, dtype: DType) -> Row:
    model = recipe.model(dtype)
    return Row(
        dtype=dtype.name,
        bits=dtype.bits,
        extended=dtype.extended,
        scale=recipe.storage(dtype).scale,
        weight_bytes=model.weight_bytes,
        bits_per_weight=model.bits_per_weight,
        model_bytes=model.model_bytes,
    )


def _measured(
    row: Row, workload: Workload, evaluation: Evaluation, master_scores: Array | None
) -> Row:
    figures = asdict(metrics.output_metrics(evaluation.scores))
    if not workload.master.is_smoke:
        figures |= asdict(metrics.language_metrics(evaluation.scores, master_scores))
    row = replace(row, shape=workload.shape, weights_digest=evaluation.digest, **figures)
    row.status, row.message, row.kernel_error = evaluation.outcome
    row.verified = evaluation.verdict.coverage if evaluation.verdict else None
    return row


def _rows(
    backend: Backend, workload: Workload, dtypes: list[DType], verify: str, report: Report
) -> Iterable[Row]:
    recipe, runner = workload.recipe, evaluator(backend, workload, verify)
    master_error = master_scores = None
    try:
        runner.expect(map(recipe.model, dtypes))
        if (master_scores := runner.run_master()) is not None:
            report.master_perplexity = metrics.perplexity(master_scores)[0]
    except ROW_ERRORS as error:
        master_error = f"with the master weights: {describe_error(error)}"
    for dtype in dtypes:
        row = sized_row(recipe, dtype)
        if master_error:
            yield replace(row, status="error", message=master_error)
            continue
        try:
            backend.trim()
            row = _measured(row, workload, runner.run(recipe.model(dtype)), master_scores)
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
        if report.recommended:
            report.recommended_options = _options(workload.recipe, report.recommended)
        for message in doubts(report.results, budget, report.recommended):
            report.warn(message)


def _options(recipe: Recipe, dtype: str) -> list[str]:
    options = ["--dtype", dtype]
    if any(storage.scale for storage in recipe.model(dtype).storages.values()):
        options += ["--scale", recipe.scale, "--fit", recipe.fit]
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
        for row in _rows(backend, workload, dtypes, verify, report) if backend else ():
            report.results.append(row)
            if on_row:
                on_row(row)
    _decide(report, workload, budget)
    return report
