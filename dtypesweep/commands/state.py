"""`state`: keeps the recurrent state in each dtype, and measures what that costs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from dtypesweep.backends.select import BackendRequest
from dtypesweep.backends.shapes import RoundedScanShape
from dtypesweep.commands.outcome import ROW_ERRORS, Outcome, describe_error, running
from dtypesweep.errors import InputError
from dtypesweep.formats.registry import DType, find_dtype
from dtypesweep.formats.state import can_hold_state
from dtypesweep.measure import metrics
from dtypesweep.measure.evaluate import evaluator
from dtypesweep.measure.settings import Settings
from dtypesweep.measure.workload import Workload
from dtypesweep.models.state_format import StateFormat
from dtypesweep.rounding.calibrator import Calibrator
from dtypesweep.spec.blocks import Recurrent
from dtypesweep.verify.verdict import Coverage, Status


@dataclass(kw_only=True)
class StateRow:
    dtype: str
    rounding: str
    status: Status = "unverified"
    message: str | None = None
    bits: int
    state_bytes: int
    kernel_error: float | None = None
    verified: Coverage | None = None
    kl: float | None = None
    kl_stderr: float | None = None
    kl_p99: float | None = None
    kl_max: float | None = None
    kl_interval: metrics.Interval | None = None
    perplexity: float | None = None
    perplexity_stderr: float | None = None
    perplexity_interval: metrics.Interval | None = None
    ppl_increase_interval: metrics.Interval | None = None
    top1: float | None = None
    by_position: list[metrics.Stretch] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.dtype} {self.rounding}"


@dataclass(kw_only=True)
class StateReport(Outcome):
    results: list[StateRow] = field(default_factory=list)
    # Both are with a float32 state, and with the weights that the rows have.
    master_perplexity: float | None = None
    master_state_bytes: int


def state_formats(dtypes: list[DType], roundings: list[str], seed: int) -> list[StateFormat]:
    for dtype in dtypes:
        if not can_hold_state(dtype):
            raise InputError(
                f"{dtype.name} has blocks with scales of their own, and a state has one scale for "
                "each channel: name a dtype without blocks"
            )
    seeds = [seed if rounding == "stochastic" else None for rounding in roundings]
    return [StateFormat(dtype, each) for dtype in dtypes for each in seeds]


def require_state(workload: Workload) -> None:
    master = workload.master
    if not master.architecture.blocks(Recurrent):
        raise InputError(
            f"state needs a language model with Mamba layers, and {master.source} is not one"
        )
    if workload.shape[1] < 3:
        raise InputError("state needs windows of 3 tokens or more, since the first has no state")


def measure_state(
    workload: Workload,
    formats: list[StateFormat],
    weights: DType,
    verify: str,
    backend_request: BackendRequest,
    on_row: Callable[[StateRow], None] = lambda row: None,
) -> StateReport:
    master, architecture = workload.master, workload.master.architecture
    settings: Settings = {**workload.settings, "weights": weights.name, "verify": verify}
    report = StateReport(
        source=master.source,
        settings=settings,
        warnings=list(workload.warnings),
        master_state_bytes=StateFormat(find_dtype("float32")).nbytes(architecture),
    )
    with running(report, backend_request) as backend:
        if backend is None:
            return report
        model = Calibrator(backend, master, workload.calibration).round(
            workload.recipe.model(weights)
        )
        runner = evaluator(backend, workload, verify, baseline=model)
        runner.expect([])
        sizes = {block.states for block in architecture.blocks(Recurrent)}
        backend.expect(RoundedScanShape(each.storage, size) for each in formats for size in sizes)
        if (master_scores := runner.run_master()) is not None:
            report.master_perplexity = metrics.perplexity(master_scores)[0]
            if doubt := metrics.chance_warning(master, report.master_perplexity):
                report.warn(doubt)
        for each in formats:
            rounding = "nearest" if each.seed is None else "stochastic"
            row = StateRow(
                dtype=each.dtype.name,
                rounding=rounding,
                bits=each.dtype.bits,
                state_bytes=each.nbytes(architecture),
            )
            try:
                evaluation = runner.run(model, each)
                row = replace(
                    row, **vars(metrics.language_metrics(evaluation.scores, master_scores))
                )
                row.by_position = metrics.by_position(evaluation.scores)
                row.status, row.message, row.kernel_error = evaluation.outcome
                row.verified = evaluation.verdict.coverage if evaluation.verdict else None
            except ROW_ERRORS as error:
                row.status, row.message = "error", describe_error(error)
            report.results.append(row)
            on_row(row)
    return report
