"""Everything that `quantize` can find out, and refuse, before the long work."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dtypesweep.arguments import check_integer, check_path, option
from dtypesweep.checkpoints.checkpoint import Checkpoint
from dtypesweep.checkpoints.model_card import ModelCard, read_card
from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.checkpoints.tokenizer_reader import read_tokenizer
from dtypesweep.commands.quantize.candidates import Candidates, asked_for, holding_weights
from dtypesweep.commands.quantize.goal import Goal
from dtypesweep.commands.quantize.records import FileOutcome, QuantizeReport
from dtypesweep.commands.quantize.sizes import FileSizes
from dtypesweep.commands.sweep.subjects import check_activations
from dtypesweep.errors import DtypesweepWarning, InputError, collecting_warnings
from dtypesweep.files import require_room, same_file
from dtypesweep.formats.registry import find_dtype
from dtypesweep.inputs.text import STANDARD_INPUT
from dtypesweep.measure.request import MOST_TOKENS, Calibrating, PathLike, WorkloadRequest
from dtypesweep.measure.workload import Workload
from dtypesweep.measure.workloads import load_workload, workload_class
from dtypesweep.models.stored import Recipe
from dtypesweep.rounding.saved_work import bytes_in
from dtypesweep.runtimes import LLAMA_CPP, RUNTIMES, find_runtime
from dtypesweep.runtimes.base import WORK_FOLDER, Runtime, Writer, WriterSource


@dataclass(frozen=True, kw_only=True)
class Saving:
    """What to write, and where. Fields are named as options are."""

    save: PathLike
    runtime: str = LLAMA_CPP
    activations: str | None = None
    mtp: bool = True
    rescale: bool = True

    def __post_init__(self) -> None:
        check_path("save", "" if self.save is None else self.save)
        check_activations(self.activations)
        if self.runtime not in [*RUNTIMES]:
            raise InputError(f"runtime must be {' or '.join(RUNTIMES)}, not {self.runtime!r}")


@dataclass(frozen=True, kw_only=True)
class QuantizeJob:
    request: WorkloadRequest
    workload: Workload
    runtime: Runtime
    goal: Goal
    activations: str
    mtp: bool
    rescale: bool
    # The file or folder, or a ladder's folder.
    path: Path
    work_folder: Path
    card: ModelCard
    writer: Writer
    candidates: Candidates

    @property
    def sizes(self) -> FileSizes:
        return FileSizes(self.writer, self.candidates)

    @property
    def has_choices(self) -> bool:
        return any(len(storages) > 1 for storages in self.candidates.values())

    @property
    def samples_text(self) -> bool:
        is_calibrated = self.has_choices or self.workload.recipe.fit == "gptq"
        return not self.workload.has_text or (
            is_calibrated and self.workload.calibration.tokens is None
        )

    @property
    def files(self) -> list[Path]:
        """Gives the files that were found and read."""
        return [*self.workload.files, *self.card.files]


@dataclass(frozen=True)
class Refusal:
    """A budget that the checkpoint's headers show to be too small."""

    report: QuantizeReport
    files: list[Path]


def blank_report(goal: Goal, sizes: FileSizes, **described: Any) -> QuantizeReport:
    budgets = [sizes.budget(limit) for limit in goal.limits]
    if goal.is_ladder:
        return QuantizeReport(**described, files=[FileOutcome(budget=budget) for budget in budgets])
    return QuantizeReport(**described, budget=budgets[0])


def _writer_source(
    request: WorkloadRequest,
    saving: Saving,
    goal: Goal,
    recipe: Recipe,
    tokenizer: Tokenizer | None,
) -> WriterSource:
    runtime, pinned = find_runtime(saving.runtime), [name for _, name in recipe.overrides]
    return WriterSource(
        master=recipe.master,
        tokenizer=tokenizer,
        card=read_card(recipe.master),
        mtp=saving.mtp,
        activations=runtime.activations_for(saving.activations, goal.dtype_name, pinned),
        scale=request.rounding.scale and recipe.scale,
    )


def _refusal(
    request: WorkloadRequest, goal: Goal, saving: Saving, runtime: Runtime
) -> Refusal | None:
    """Reads no weights, and so fetches none from a hub."""
    # If the run goes on, it gives the same warnings.
    with warnings.catch_warnings(action="ignore", category=DtypesweepWarning):
        recipe = workload_class(request).read_recipe(request, headers_only=True)
        if not isinstance(master := recipe.master, Checkpoint):
            return None
        tokenizer = read_tokenizer(master, request.source.tokenizer)
        writer = runtime.writer(source := _writer_source(request, saving, goal, recipe, tokenizer))
    sizes = FileSizes(writer, asked_for(runtime, writer, recipe, None))
    if (nearest := sizes.nearest(goal)) is None:
        return None
    report = blank_report(
        goal,
        sizes,
        source=master.source,
        runtime=runtime.name,
        complete=True,
        nearest_budget=nearest,
    )
    return Refusal(report, [*master.files, *tokenizer.files, *source.card.files])


def _work_folder(path: Path, is_ladder: bool) -> Path:
    """It is on the files' own disk, so that a draft can take its name without being copied."""
    beside = (path := path.resolve()).parent / f".{path.name[:60]}{WORK_FOLDER}"
    return path / WORK_FOLDER if is_ladder or (path.is_dir() and not beside.exists()) else beside


def _check_destination(job: QuantizeJob) -> None:
    request = job.request
    texts = request.scoring.text, request.calibration_text
    named = request.source.model, request.source.tokenizer, *texts
    inputs = [0 if name == STANDARD_INPUT else Path(name) for name in named if name]
    inputs += [*job.files, *(path.parent for path in job.workload.master.files)]
    if not job.goal.is_ladder and any(same_file(job.path, read) for read in inputs):
        raise InputError(f"{option('save')} would overwrite {job.path}, which this run reads")
    size = sum(map(job.sizes.likely, job.goal.limits))
    if request.rounding.fit == "gptq":
        # The rounded matrices wait in the work folder, where an earlier run may have left some.
        size += max(size - bytes_in(job.work_folder), 0)
    require_room(next(folder for folder in job.work_folder.parents if folder.exists()), size)


def prepare(request: WorkloadRequest, goal: Goal, saving: Saving) -> QuantizeJob | Refusal:
    check_integer("seq_len", request.scoring.seq_len, 2, MOST_TOKENS)
    runtime, path = find_runtime(saving.runtime), Path(saving.save)
    if not goal.is_ladder:
        runtime.require_destination(path)
        if not path.resolve().parent.is_dir():
            raise InputError(f"{option('save')}: there is no folder {path.parent}")
    elif not os.path.isdir(path) and (os.path.lexists(path) or path.suffix.lower() == ".gguf"):
        raise InputError(f"with a list of budgets, {option('save')} names a folder, and not {path}")
    if goal.dtype is not None:
        runtime.require_dtype(find_dtype(goal.dtype))
        given = request.calibrating or Calibrating()
        for name, value in ("calibration", given.text), ("calibration_tokens", given.tokens):
            if value is not None and request.rounding.fit != "gptq":
                raise InputError(f"with one dtype, {option(name)} needs {option('fit', 'gptq')}")
    if goal.has_sizes and (refusal := _refusal(request, goal, saving, runtime)):
        return refusal
    workload = load_workload(replace(request, source=replace(request.source, needs_tokenizer=True)))
    workload.require_language("quantize")
    with collecting_warnings(workload.warnings):
        source = _writer_source(request, saving, goal, workload.recipe, workload.tokenizer)
        writer = runtime.writer(source)
    asked = asked_for(runtime, writer, workload.recipe, goal.dtype)
    writer.require_usable(asked, goal.dtype_name)
    job = QuantizeJob(
        request=request,
        workload=workload,
        runtime=runtime,
        goal=goal,
        activations=source.activations,
        mtp=saving.mtp,
        rescale=saving.rescale,
        path=path,
        work_folder=_work_folder(path, goal.is_ladder),
        card=source.card,
        writer=writer,
        candidates=holding_weights(asked, writer.master),
    )
    _check_destination(job)
    return job
