"""The public functions that run models: `build_model`, `mount`, `sweep` and `quantize`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from dtypesweep.arguments import check_callback, check_path
from dtypesweep.arrays import Array, as_array
from dtypesweep.backends.select import BackendRequest, Skip, open_backend
from dtypesweep.commands.quantize.records import Goal, QuantizeReport
from dtypesweep.commands.sweep.budget import Budget, parse_size
from dtypesweep.commands.sweep.command import check_budget, run_sweep
from dtypesweep.commands.sweep.records import Report, Row
from dtypesweep.commands.sweep.subjects import choose_activations, sweep_subjects
from dtypesweep.errors import BackendUnavailable, InputError
from dtypesweep.formats.registry import select_dtypes
from dtypesweep.inputs.calibration import Calibration
from dtypesweep.measure.workload import Overrides, PathLike, WorkloadRequest
from dtypesweep.models.blocks.smoke import run_smoke
from dtypesweep.models.language import LanguageModel, Schedule, hidden_passes
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.rounding.calibrator import Calibrator
from dtypesweep.rounding.progress import OnProgress, no_progress


class _Unstated(str):
    """A default that can be told from the same text, given on purpose."""


_ALL = _Unstated("all")


class Model:
    """A model in a dtype, from `build_model`. Weights are encoded when it is mounted."""

    def __init__(self, stored: StoredModel, dtype: str, calibration: Calibration) -> None:
        self._stored, self._calibration = stored, calibration
        self.dtype = dtype
        self.weight_bytes = stored.weight_bytes
        self.model_bytes = stored.model_bytes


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
    request = WorkloadRequest(model, seed, d_model, revision=revision, scale=scale, fit=fit)
    workload = replace(
        request, overrides=overrides, calibration=calibration, tokenizer=tokenizer
    ).load()
    recipe = workload.recipe
    return Model(recipe.model(dtype), recipe.storage(dtype).dtype.name, workload.calibration)


class Mounted:
    """A model whose packed weights are on a backend, from `mount`."""

    def __init__(self, weights: MountedWeights) -> None:
        self._weights: MountedWeights | None = weights
        self._last_shape: tuple[int, ...] = ()
        self.backend = weights.backend.identity.backend

    def forward(self, x: ArrayLike) -> Array:
        """Takes token ids [batch, tokens] to logits, or for smoke, [batch, tokens, width]."""
        if self._weights is None:
            raise InputError("the model is no longer mounted: call forward inside `with mount`")
        x, architecture = as_array(x, "x"), self._weights.model.master.architecture
        if x.shape != self._last_shape:
            self._weights.backend.trim()  # or each new length would keep buffers of its own
            self._last_shape = x.shape
        if architecture.family == "smoke":
            if (
                x.ndim != 3
                or x.shape[2] != architecture.width
                or not x.size
                or x.dtype.kind not in "fiu"
            ):
                raise InputError(
                    f"x must be numbers [batch, tokens, {architecture.width}], not {x.shape}"
                )
            return run_smoke(self._weights, x.astype(np.float32))
        if x.ndim != 2 or not x.size or x.dtype.kind not in "iu":
            raise InputError(f"x must be token ids [batch, tokens], not {x.dtype} {x.shape}")
        if x.min() < 0 or x.max() >= architecture.vocabulary:
            raise InputError(f"token ids must be from 0 to {architecture.vocabulary - 1}")
        return _logits_of(LanguageModel(self._weights), x.astype(np.int32))


def _logits_of(network: LanguageModel, tokens: Array) -> Array:
    backend, architecture = network.backend, network.architecture
    schedule = Schedule.of(backend, architecture, tokens.shape[0], tokens.shape[1], None)
    logits = np.empty((tokens.size, architecture.vocabulary), np.float32)
    with closing(hidden_passes(network, schedule, tokens)) as passes:
        for one_pass, hidden in passes:
            for _, rows in network.logit_blocks(one_pass):
                with network.holding_head():
                    block = backend.empty(rows.stop - rows.start, architecture.vocabulary)
                    network.logits(backend, hidden[rows, :], block)
                    logits[one_pass.tokens][rows] = backend.read(block)
    return logits.reshape(*tokens.shape, -1)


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
        stored = Calibrator(opened, model._stored.master, model._calibration).round(model._stored)
        mounted = Mounted(MountedWeights(opened, stored).mount_all())
        try:
            yield mounted
        finally:
            mounted._weights = None


def _bytes(size: int | str | None) -> int | None:
    return parse_size(size) if isinstance(size, str) else size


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
) -> Report:
    """Runs the model in each dtype. Arguments are the command's options; `text` is a path.

    Bad arguments and files raise InputError. What goes wrong with a dtype is in its row.
    """
    paths = list(gguf) if isinstance(gguf, Iterable) and not isinstance(gguf, str) else [gguf]
    for path in paths:
        check_path("gguf", path or "")
    chosen = [] if paths and dtype is _ALL else select_dtypes(dtype)
    backend_request = BackendRequest(backend, device, kernels, require_gpu, on_skip)
    budget = Budget(max_kl, max_ppl_increase, _bytes(max_size))
    check_callback("on_row", on_row)
    request = WorkloadRequest(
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
        calibration=calibration,
    )
    check_budget(budget, request, verify)
    activations = choose_activations(activations, bool(paths))
    workload = request.load()
    subjects = sweep_subjects(workload, chosen, paths, activations)
    return run_sweep(workload, subjects, activations, backend_request, verify, budget, on_row)


def quantize(
    model: PathLike,
    save: PathLike,
    *,
    max_size: int | str | None = None,
    max_kl: float | None = None,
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
) -> QuantizeReport:
    """Writes a GGUF file for one of `max_size`, `max_kl` and `dtype`, and measures it.

    A budget that cannot be met saves nothing, and gives a report that is not `ok`.
    """
    from dtypesweep.commands.quantize import command, job

    goal = Goal(_bytes(max_size), max_kl, dtype)
    backend_request = BackendRequest(backend, device, kernels, require_gpu, on_skip)
    check_callback("on_progress", on_progress)
    request = WorkloadRequest(
        model, seed, None, seq_len, batch, text, tokenizer, revision, max_tokens,
        fit=fit, overrides=overrides, calibration=calibration, for_quantize=True,
    )  # fmt: skip
    check_budget(Budget(), request, verify)
    prepared = job.prepare(request, goal, save, activations)
    return command.quantize(prepared, backend_request, verify, on_progress or no_progress)
