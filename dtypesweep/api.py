"""The public functions that run models: `build_model`, `mount`, `sweep` and `quantize`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from numpy.typing import ArrayLike

from dtypesweep.arguments import check_callback, check_path
from dtypesweep.arrays import Array, as_array
from dtypesweep.backends.select import BackendRequest, Skip, open_backend
from dtypesweep.commands.quantize.goal import Goal, Kls, Sizes
from dtypesweep.commands.quantize.records import QuantizeReport
from dtypesweep.commands.sweep.budget import Budget, parse_size
from dtypesweep.commands.sweep.command import check_budget, run_sweep
from dtypesweep.commands.sweep.records import Report, Row
from dtypesweep.commands.sweep.subjects import sweep_activations, sweep_subjects
from dtypesweep.errors import BackendUnavailable, InputError
from dtypesweep.formats.registry import select_dtypes
from dtypesweep.measure.request import (
    Calibrating,
    Overrides,
    PathLike,
    Rounding,
    Scoring,
    Source,
    WorkloadRequest,
)
from dtypesweep.measure.workload import Workload
from dtypesweep.measure.workloads import load_workload
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.rounding.calibrator import Calibrator
from dtypesweep.rounding.progress import OnProgress, no_progress
from dtypesweep.runtimes import LLAMA_CPP, VLLM
from dtypesweep.verify.self_test import with_proven_kernels


class _Unstated(str):
    """A default that can be told from the same text, given on purpose."""


_ALL = _Unstated("all")


class Model:
    """A model in a dtype, from `build_model`. Weights are encoded when it is mounted."""

    def __init__(self, workload: Workload, dtype: str) -> None:
        self._workload, self._stored = workload, workload.recipe.model(dtype)
        self.dtype = workload.recipe.storage(dtype).dtype.name
        self.weight_bytes = self._stored.weight_bytes
        self.model_bytes = self._stored.model_bytes


def build_model(
    model: PathLike = "smoke",
    dtype: str = "float32",
    *,
    scale: str | None = None,
    fit: str = "absmax",
    overrides: Overrides = (),
    seed: int | None = None,
    d_model: int | None = None,
    revision: str | None = None,
    calibration: PathLike | None = None,
    tokenizer: PathLike | None = None,
) -> Model:
    """`model` is `smoke`, a preset, a path or a hub id."""
    request = WorkloadRequest(
        source=Source(
            model=model, revision=revision, tokenizer=tokenizer, seed=seed, d_model=d_model
        ),
        rounding=Rounding(scale=scale, fit=fit, overrides=overrides),
        calibrating=Calibrating.for_fit(fit, calibration),
    )
    return Model(load_workload(request), dtype)


class Mounted:
    """A model whose packed weights are on a backend, from `mount`."""

    def __init__(self, workload: Workload, weights: MountedWeights) -> None:
        self._workload = workload
        self._weights: MountedWeights | None = weights
        self._last_shape: tuple[int, ...] = ()
        self.backend = weights.backend.identity.backend

    def forward(self, x: ArrayLike) -> Array:
        """Takes token ids [batch, tokens] to logits, or for smoke, [batch, tokens, width]."""
        if self._weights is None:
            raise InputError("the model is no longer mounted: call forward inside `with mount`")
        x = as_array(x, "x")
        if x.shape != self._last_shape:
            self._weights.backend.trim()  # or each new length would keep buffers of its own
            self._last_shape = x.shape
        return self._workload.forward(self._weights, x)


def mount(
    model: Model, backend: str = "auto", *, device: int | None = None, kernels: str | None = None
) -> AbstractContextManager[Mounted]:
    """Raises BackendUnavailable when a backend that was named cannot be had."""
    if not isinstance(model, Model):
        raise InputError(f"mount takes what build_model returns, not a {type(model).__name__}")
    return _mounted(model, BackendRequest(backend, device, kernels))


@contextmanager
def _mounted(model: Model, backend_request: BackendRequest) -> Iterator[Mounted]:
    opened, skipped = open_backend(backend_request)
    if opened is None:
        raise BackendUnavailable(skipped[0].reason, skipped[0].cure)
    with opened:
        backend = with_proven_kernels(opened.suited_to(model._workload.work))
        stored = Calibrator(backend, model._workload).round(model._stored)
        mounted = Mounted(model._workload, MountedWeights(backend, stored).mount_all())
        try:
            yield mounted
        finally:
            mounted._weights = None


def _bytes(size: int | str | None) -> int | None:
    return parse_size(size) if isinstance(size, str) else size


def _names(option: str, given: PathLike | Iterable[PathLike]) -> list[PathLike]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for name in names:
        check_path(option, name or "")
    return names


def sweep(
    dtype: str | Iterable[str] = _ALL,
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
    calibration: PathLike | None = None,
    gguf: PathLike | Iterable[PathLike] = (),
    activations: str | None = None,
    quantized: PathLike | Iterable[PathLike] = (),
) -> Report:
    """Runs the model in each dtype. Arguments are the command's options; `text` is a path.

    Bad arguments and files raise InputError. What goes wrong with a dtype is in its row.
    """
    saved = {LLAMA_CPP: _names("gguf", gguf), VLLM: _names("quantized", quantized)}
    chosen = [] if any(saved.values()) and dtype is _ALL else select_dtypes(dtype)
    backend_request = BackendRequest(backend, device, kernels, require_gpu, on_skip)
    budget = Budget(max_kl, max_ppl_increase, _bytes(max_size))
    check_callback("on_row", on_row)
    request = WorkloadRequest(
        source=Source(
            model=model, revision=revision, tokenizer=tokenizer, seed=seed, d_model=d_model
        ),
        scoring=Scoring(text=text, seq_len=seq_len, batch=batch, max_tokens=max_tokens),
        rounding=Rounding(scale=scale, fit=fit, overrides=overrides),
        calibrating=Calibrating.for_fit(fit, calibration),
    )
    check_budget(budget, request, verify)
    setting = sweep_activations(activations, saved)
    workload = load_workload(request)
    subjects = sweep_subjects(workload, chosen, saved, activations)
    return run_sweep(workload, subjects, setting, backend_request, verify, budget, on_row)


def quantize(
    model: PathLike,
    save: PathLike,
    *,
    max_size: Sizes | None = None,
    max_kl: Kls | None = None,
    dtype: str | None = None,
    overrides: Overrides = (),
    fit: str = "gptq",
    calibration: PathLike | None = None,
    text: PathLike | None = None,
    seed: int | None = None,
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
    on_skip: Callable[[Skip], None] | None = None,
    on_progress: OnProgress | None = None,
    activations: str | None = None,
    mtp: bool = True,
    runtime: str = LLAMA_CPP,
    scale: str | None = None,
    calibration_tokens: int | None = None,
    rescale: bool = True,
) -> QuantizeReport:
    """Writes a file for one of `max_size`, `max_kl` and `dtype`, and measures it.

    For vllm, or with a list of budgets, `save` is a folder. A budget that cannot be met saves
    nothing, and gives a report that is not `ok`.
    """
    from dtypesweep.commands.quantize import command, job
    from dtypesweep.report.ladder_page import write_ladder_page

    goal = Goal.of(max_size, max_kl, dtype)
    backend_request = BackendRequest(backend, device, kernels, require_gpu, on_skip)
    check_callback("on_progress", on_progress)
    request = WorkloadRequest(
        source=Source(model=model, revision=revision, tokenizer=tokenizer, seed=seed),
        scoring=Scoring(text=text, seq_len=seq_len, batch=batch, max_tokens=max_tokens),
        rounding=Rounding(scale=scale, fit=fit, overrides=overrides),
        calibrating=Calibrating.to_quantize(fit, calibration, calibration_tokens),
    )
    check_budget(Budget(), request, verify)
    saving = job.Saving(
        save=save, runtime=runtime, activations=activations, mtp=bool(mtp), rescale=bool(rescale)
    )
    prepared = job.prepare(request, goal, saving)
    report = command.quantize(prepared, backend_request, verify, on_progress or no_progress)
    write_ladder_page(prepared, report)
    return report
