"""`bench`: the speed of each dtype, for a model or for one operator."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dtypesweep.backends.base import AnyBackend, Product
from dtypesweep.backends.select import Choice
from dtypesweep.errors import InputError
from dtypesweep.formats.registry import DType, find_dtype
from dtypesweep.formats.storage import Storage
from dtypesweep.jobs.records import ROW_ERRORS, Outcome, describe_error, running
from dtypesweep.jobs.timing import Timer
from dtypesweep.jobs.trials import Trial, linear_trials, model_trials, scan_trial
from dtypesweep.jobs.workload import Workload
from dtypesweep.weights.presets import seeded_matrix

_MOST_ELEMENTS = 1 << 31
_MOST_COLUMNS = 1 << 22
_MOST_STATES = 512


@dataclass(kw_only=True)
class BenchRow:
    dtype: str
    bits: int
    extended: bool
    status: str
    message: str | None = None
    phase: str | None = None
    tokens: int | None = None
    kernel_error: float | None = None
    bytes_moved: int | None = None
    seconds: float | None = None
    spread: float | None = None
    repeats: int | None = None
    tokens_per_second: float | None = None
    gb_per_second: float | None = None
    bandwidth_share: float | None = None
    tflops: float | None = None


@dataclass(kw_only=True)
class BenchReport(Outcome):
    results: list[BenchRow] = field(default_factory=list)
    bandwidth_gb_per_second: float | None = None


@dataclass(frozen=True)
class Subject:
    """What is timed: for each dtype, the linears to compile ahead and the trials."""

    source: str
    settings: dict[str, object]
    dtypes: list[DType]
    products: Callable[[DType], Iterable[Product]]
    trials: Callable[[AnyBackend, DType], Iterable[Trial]]
    trials_a_dtype: int = 1
    files: Sequence[Path] = ()
    warnings: Sequence[str] = ()


def _within_limit(what: str, *sizes: int) -> None:
    if math.prod(sizes) > _MOST_ELEMENTS:
        raise InputError(f"{what} is past the limit of {_MOST_ELEMENTS} elements")


def model_subject(workload: Workload, dtypes: list[DType]) -> Subject:
    if workload.master.is_smoke:
        raise InputError("bench needs a language model: a preset, a path or a hub id")
    tokens, recipe = workload.inputs[: workload.batch or 1], workload.recipe
    if tokens.shape[1] < 2:
        raise InputError("bench needs --seq-len 2 or more, to compare decode with prefill")
    _within_limit("--batch × --seq-len × the vocabulary", tokens.size, workload.shape[2])

    def products(dtype: DType) -> list[Product]:
        model = recipe.model(dtype)
        return model.products(tokens.size) + model.products(len(tokens))

    return Subject(
        workload.master.source,
        workload.settings | {"op": "model", "windows": len(tokens)},
        dtypes,
        products,
        lambda backend, dtype: model_trials(backend, recipe.model(dtype), tokens),
        trials_a_dtype=2,
        files=workload.files,
        warnings=workload.warnings,
    )


def linear_subject(
    shape: tuple[int, ...], tokens: list[int], dtypes: list[DType], scale: str, fit: str, seed: int
) -> Subject:
    if len(shape) != 2 or shape[1] > _MOST_COLUMNS:
        raise InputError(f"--shape for linear is OUTPUTSxINPUTS, with inputs up to {_MOST_COLUMNS}")
    _within_limit("--shape", *shape)
    _within_limit("--tokens × --shape", max(tokens), max(shape))
    source = seeded_matrix(shape[0], shape[1], seed)
    storages = {dtype: Storage.of(dtype, scale, fit) for dtype in dtypes}
    return Subject(
        "linear {}x{}".format(*shape),
        {"op": "linear", "shape": shape, "scale": scale, "fit": fit, "seed": seed},
        dtypes,
        lambda dtype: [Product(storages[dtype], count, *source.shape) for count in tokens],
        lambda backend, dtype: linear_trials(backend, source, storages[dtype], tokens, seed),
        trials_a_dtype=len(tokens),
    )


def scan_subject(shape: tuple[int, ...], seed: int) -> Subject:
    shape = (*shape, 16) if len(shape) == 3 else shape
    if len(shape) != 4 or shape[3] > _MOST_STATES:
        limit = f"with states up to {_MOST_STATES}"
        raise InputError(f"--shape for scan is BATCHxLENGTHxCHANNELS[xSTATES], {limit}")
    _within_limit("--shape", shape[0], shape[2], max(shape[1], shape[3]))
    return Subject(
        "scan " + "x".join(map(str, shape)),
        {"op": "scan", "shape": shape, "seed": seed},
        [find_dtype("float32")],
        lambda dtype: [],
        lambda backend, dtype: [scan_trial(backend, shape, seed)],
    )


def _row(dtype: DType, status: str, message: str | None) -> BenchRow:
    return BenchRow(
        dtype=dtype.name, bits=dtype.bits, extended=dtype.extended, status=status, message=message
    )


def _timed(dtype: DType, trial: Trial, timer: Timer, bandwidth: float | None) -> BenchRow:
    row = _row(dtype, trial.verdict.status, trial.verdict.failure)
    row.phase, row.tokens = trial.phase, trial.tokens
    row.kernel_error, row.bytes_moved = trial.verdict.error, trial.bytes_moved
    # A wrong result has no speed.
    if row.status == "pass" and (timing := timer.measure(trial.recording, trial.runs_recorded)):
        row.seconds, row.spread, row.repeats = timing.seconds, timing.spread, timing.repeats
        row.tokens_per_second = trial.tokens / timing.seconds
        row.gb_per_second = trial.bytes_moved / timing.seconds / 1e9
        row.bandwidth_share = bandwidth and row.gb_per_second / bandwidth
        row.tflops = trial.flops and trial.flops / timing.seconds / 1e12
    return row


def bench(
    subject: Subject,
    choice: Choice,
    repeats: int | None = None,
    on_row: Callable[[BenchRow], None] = lambda row: None,
) -> BenchReport:
    report = BenchReport(
        source=subject.source, settings=subject.settings, warnings=list(subject.warnings)
    )

    def add(row: BenchRow) -> None:
        report.results.append(row)
        on_row(row)

    with running(report, choice) as backend:
        if backend is None:
            return report
        if doubt := backend.identity.graph_warning:
            report.warn(doubt)
        for dtype in subject.dtypes:
            backend.expect(subject.products(dtype))
        timer = Timer(backend, repeats)
        bandwidth = timer.bandwidth()
        report.bandwidth_gb_per_second = bandwidth = bandwidth and bandwidth / 1e9
        for dtype in subject.dtypes:
            try:
                backend.trim()
                with backend.scope():
                    for trial in subject.trials(backend, dtype):
                        add(_timed(dtype, trial, timer, bandwidth))
            except ROW_ERRORS as error:
                add(_row(dtype, "error", describe_error(error)))
    return report
