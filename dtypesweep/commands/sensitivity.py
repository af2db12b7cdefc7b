"""`sensitivity`: rounds one part of a model at a time, to show where a dtype does its damage."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.select import BackendRequest
from dtypesweep.commands.outcome import ROW_ERRORS, Outcome, describe_error, running
from dtypesweep.errors import InputError
from dtypesweep.formats.registry import DType
from dtypesweep.measure import metrics
from dtypesweep.measure.evaluate import Evaluation
from dtypesweep.measure.workload import Workload
from dtypesweep.models.stored import StoredModel
from dtypesweep.rounding.calibrator import Calibrator
from dtypesweep.rounding.spill import RoundedMatrices
from dtypesweep.spec.master import Master
from dtypesweep.spec.tensors import kind_of, layer_of
from dtypesweep.verify.verdict import Status

ALL_MATRICES = "all matrices"


@dataclass(kw_only=True)
class PartRow:
    part: str
    status: Status = "unverified"
    message: str | None = None
    tensors: int
    bytes_saved: int
    kernel_error: float | None = None
    kl: float | None = None
    kl_stderr: float | None = None
    kl_per_megabyte: float | None = None
    perplexity: float | None = None
    perplexity_stderr: float | None = None
    top1: float | None = None
    by_position: list[metrics.Stretch] = field(default_factory=list)
    kl_p99: float | None = None
    kl_max: float | None = None
    kl_interval: tuple[float, float] | None = None
    perplexity_interval: tuple[float, float] | None = None
    ppl_increase_interval: tuple[float, float] | None = None
    fallbacks: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class SensitivityReport(Outcome):
    results: list[PartRow] = field(default_factory=list)
    master_perplexity: float | None = None


def _part_of(master: Master, name: str, by: str) -> str | None:
    kind, layer = kind_of(name), layer_of(name)
    if master.spec(name).role not in ("matrix", "a_log", "skip", "conv"):
        return None
    return f"layers.{layer}" if by == "layer" and layer is not None else kind


def parts_of(workload: Workload, by: str) -> dict[str, list[str]]:
    """Norms, biases and routers are never rounded. The last part is what a sweep rounds."""
    master = workload.master
    if workload.shape[1] < 2:
        raise InputError("sensitivity needs --seq-len 2 or more")
    workload.require_language("sensitivity")
    parts: dict[str, list[str]] = {}
    for name in master.tensors:
        if part := _part_of(master, name, by):
            parts.setdefault(part, []).append(name)
    return parts | {ALL_MATRICES: master.matrices}


def _measure(row: PartRow, evaluation: Evaluation, master_scores: Array | None) -> None:
    for name, value in vars(metrics.language_metrics(evaluation.scores, master_scores)).items():
        setattr(row, name, value)
    row.by_position = metrics.by_position(evaluation.scores)
    if row.kl is not None and row.bytes_saved > 0:
        row.kl_per_megabyte = row.kl / row.bytes_saved * 1e6
    row.status, row.message, row.kernel_error = evaluation.outcome


def _damage(row: PartRow) -> tuple[bool, bool, float, float]:
    """Sorts the worst first. A part that saves nothing and costs something is worst of all."""
    cost = row.kl if row.kl is not None and np.isfinite(row.kl) else 0.0
    rate = cost / row.bytes_saved if row.bytes_saved > 0 else np.inf if cost else 0.0
    return row.part == ALL_MATRICES, row.status in ("fail", "error"), -rate, -cost


def sensitivity(
    workload: Workload,
    dtype: DType,
    by: str,
    verify: str,
    backend_request: BackendRequest,
    on_row: Callable[[PartRow], None] = lambda row: None,
) -> SensitivityReport:
    master, storage = workload.master, workload.recipe.storage(dtype)
    parts = parts_of(workload, by)
    untouched = StoredModel.unrounded(master)
    rounded_alone = {part: dict.fromkeys(names, storage) for part, names in parts.items()}
    models = {k: StoredModel(master, untouched.storages | v) for k, v in rounded_alone.items()}
    report = SensitivityReport(**workload.described(dtype=dtype.name, by=by, verify=verify))
    with running(report, backend_request, workload.work) as backend:
        if backend is None:
            return report
        runner = workload.evaluator(backend, verify)
        runner.expect([models[ALL_MATRICES]])
        master_scores = runner.run_master()
        report.master_perplexity = metrics.master_perplexity(master, master_scores, report.warn)
        calibrator, rounded = Calibrator(backend, workload), RoundedMatrices()
        calibrator.round_all([models[ALL_MATRICES]], rounded)
        for part, model in models.items():
            saved = untouched.model_bytes - model.model_bytes
            count, fallbacks = len(parts[part]), model.fallbacks
            row = PartRow(part=part, tensors=count, bytes_saved=saved, fallbacks=fallbacks)
            try:
                _measure(row, runner.run(calibrator.round_all([model], rounded)[0]), master_scores)
            except ROW_ERRORS as error:
                row.status, row.message = "error", describe_error(error)
            report.results = sorted([*report.results, row], key=_damage)
            on_row(row)
    return report
