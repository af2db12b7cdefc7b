"""The sweep: one row for each dtype."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace

from dtypesweep.arguments import check_callback
from dtypesweep.arrays import Array
from dtypesweep.backends.base import AnyBackend
from dtypesweep.backends.select import Choice, Skip
from dtypesweep.errors import InputError, flag
from dtypesweep.formats.registry import DType, select_dtypes
from dtypesweep.jobs import metrics
from dtypesweep.jobs.decide import (
    Budget,
    chance_warning,
    doubts,
    mark_frontier,
    parse_size,
    recommend,
)
from dtypesweep.jobs.evaluate import Evaluation, evaluator
from dtypesweep.jobs.records import ROW_ERRORS, Outcome, Report, Row, describe_error, running
from dtypesweep.jobs.watch import MODES
from dtypesweep.jobs.workload import Overrides, PathLike, Request, Workload, recipe_settings
from dtypesweep.models.model import Recipe


def _sized_row(recipe: Recipe, dtype: DType) -> Row:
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
    figures = metrics.output_metrics(evaluation.scores)
    if not workload.master.is_smoke:
        figures |= metrics.language_metrics(evaluation.scores, master_scores)
    row = replace(row, shape=workload.shape, weights_digest=evaluation.digest, **figures)
    row.status, row.message, row.kernel_error = evaluation.outcome
    row.verified = evaluation.verdict.coverage if evaluation.verdict else None
    return row


def _rows(
    backend: AnyBackend, workload: Workload, dtypes: list[DType], verify: str, report: Report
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
        row = _sized_row(recipe, dtype)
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
    if doubt := chance_warning(master, perplexity):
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


def check_budget(budget: Budget, request: Request, verify: str) -> None:
    if verify not in MODES:
        raise InputError(f"verify must be sample, full or off, not {verify!r}")
    for name in budget.limits:
        if request.text is None:
            raise InputError(f"{flag(name)} needs --text, to measure quality on")
        if verify == "off":
            raise InputError(f"{flag(name)} needs rows that are verified")


def run_sweep(
    workload: Workload,
    dtypes: list[DType],
    choice: Choice,
    verify: str,
    budget: Budget,
    on_row: Callable[[Row], None] | None = None,
) -> Report:
    report = Report(
        source=workload.master.source,
        settings=workload.settings | {"verify": verify},
        warnings=list(workload.warnings),
        budget=budget.limits,
    )
    with running(report, choice) as backend:
        for row in _rows(backend, workload, dtypes, verify, report) if backend else ():
            report.results.append(row)
            if on_row:
                on_row(row)
    _decide(report, workload, budget)
    return report


def sweep(
    dtype: str | Iterable[str] = "all",
    *,
    model: PathLike = "smoke",
    text: PathLike | None = None,
    scale: str | None = None,
    fit: str = "absmax",
    overrides: Overrides = (),
    seed: int | None = None,
    d_model: int | None = None,
    seq_len: int | None = None,
    batch: int | None = None,
    max_tokens: int | None = None,
    tokenizer: PathLike | None = None,
    revision: str | None = None,
    backend: str = "auto",
    device: int | None = None,
    kernels: str | None = None,
    require_gpu: bool = False,
    verify: str = "sample",
    max_kl: float | None = None,
    max_ppl_increase: float | None = None,
    max_size: int | str | None = None,
    on_skip: Callable[[Skip], None] | None = None,
    on_row: Callable[[Row], None] | None = None,
) -> Report:
    """Runs the model in each dtype. Arguments are the command's options; `text` is a path.

    Bad arguments and files raise InputError. What goes wrong with a dtype is in its row.
    """
    chosen = select_dtypes(dtype)
    choice = Choice(backend, device, kernels, require_gpu, on_skip)
    size_limit = parse_size(max_size) if isinstance(max_size, str) else max_size
    budget = Budget(max_kl, max_ppl_increase, size_limit)
    check_callback("on_row", on_row)
    request = Request(
        model=model,
        seed=seed,
        d_model=d_model,
        seq_len=seq_len,
        batch=batch,
        text=text,
        tokenizer=tokenizer,
        revision=revision,
        max_tokens=max_tokens,
        scale=scale,
        fit=fit,
        overrides=overrides,
    )
    check_budget(budget, request, verify)
    return run_sweep(request.load(), chosen, choice, verify, budget, on_row)


@dataclass(frozen=True)
class Size:
    dtype: str
    bits: int
    extended: bool
    scale: str | None
    weight_bytes: int
    bits_per_weight: float
    model_bytes: int


@dataclass(kw_only=True)
class Sizes(Outcome):
    parameters: int
    sizes: list[Size] = field(default_factory=list)


def dry_run(dtypes: list[DType], recipe: Recipe) -> Sizes:
    """Every dtype's size, from shapes alone."""
    rows = [vars(_sized_row(recipe, dtype)) for dtype in dtypes]
    return Sizes(
        complete=True,
        source=recipe.master.source,
        settings=recipe_settings(recipe),
        warnings=list(recipe.master.warnings),
        parameters=sum(tensor.size for tensor in recipe.master.tensors.values()),
        sizes=[Size(*(row[part.name] for part in fields(Size))) for row in rows],
    )
