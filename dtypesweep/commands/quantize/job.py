"""Everything that `quantize` can find out, and refuse, before the long work."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from dtypesweep.arguments import check_integer, check_path, option
from dtypesweep.commands.quantize.candidates import Candidates, holding_weights
from dtypesweep.commands.quantize.records import Goal
from dtypesweep.commands.sweep.subjects import choose_activations
from dtypesweep.errors import InputError, collecting_warnings
from dtypesweep.files import require_room, same_file
from dtypesweep.formats.registry import find_dtype
from dtypesweep.inputs.text import STANDARD_INPUT
from dtypesweep.measure.request import MOST_TOKENS, PathLike, WorkloadRequest
from dtypesweep.measure.workload import Workload
from dtypesweep.measure.workloads import load_workload
from dtypesweep.rounding.spill import IN_MEMORY_BYTES
from dtypesweep.runtimes import LLAMA_CPP, find_runtime
from dtypesweep.runtimes.base import Runtime, Writer


@dataclass(frozen=True, kw_only=True)
class QuantizeJob:
    workload: Workload
    runtime: Runtime
    goal: Goal
    activations: str
    path: Path
    writer: Writer
    candidates: Candidates

    def sizes(self) -> list[list[int]]:
        """Gives each group's bytes in each of its candidates."""
        size = self.writer.group_bytes
        return [[size(group, s) for s in storages] for group, storages in self.candidates.items()]

    @property
    def has_choices(self) -> bool:
        return any(len(storages) > 1 for storages in self.candidates.values())

    @property
    def nearest_size(self) -> dict[str, float] | None:
        """Gives the smallest budget that can be met, if the goal's size cannot."""
        least, most = self.extreme_size(largest=False), self.goal.max_size
        return {"max_size": least} if most is not None and most < least else None

    def extreme_size(self, largest: bool) -> int:
        return self.writer.fixed_bytes + sum(map(max if largest else min, self.sizes()))


def _check_destination(job: QuantizeJob, request: WorkloadRequest) -> None:
    texts = request.scoring.text, request.calibration_text
    named = request.source.model, request.source.tokenizer, *texts
    inputs = [0 if name == STANDARD_INPUT else Path(name) for name in named if name]
    if any(same_file(job.path, read) for read in (*inputs, *job.workload.files)):
        raise InputError(f"{option('save')} would overwrite {job.path}, which this run reads")
    # The size for a KL is not known yet, and the file for it is checked again later.
    size = job.extreme_size(largest=False)
    if job.goal.max_size is not None:
        size = max(size, min(int(job.goal.max_size), job.extreme_size(largest=True)))
    require_room(job.path.resolve().parent, size)
    if size > IN_MEMORY_BYTES and request.rounding.fit == "gptq":
        scratch = Path(tempfile.gettempdir())
        shared = scratch.stat().st_dev == job.path.resolve().parent.stat().st_dev
        require_room(scratch, size * (1 + shared))


def prepare(
    request: WorkloadRequest, goal: Goal, save: PathLike, activations: str | None
) -> QuantizeJob:
    check_path("save", "" if save is None else save)
    check_integer("seq_len", request.scoring.seq_len, 2, MOST_TOKENS)
    runtime, path = find_runtime(LLAMA_CPP), Path(save)
    activations = choose_activations(activations, runtime.name)
    runtime.require_destination(path)
    if goal.dtype is not None:
        runtime.require_dtype(find_dtype(goal.dtype))
        if request.calibration_text is not None and request.rounding.fit != "gptq":
            raise InputError(
                f"with one dtype, {option('calibration')} needs {option('fit', 'gptq')}"
            )
    workload = load_workload(replace(request, source=replace(request.source, needs_tokenizer=True)))
    workload.require_language("quantize")
    with collecting_warnings(workload.warnings):
        writer = runtime.writer(workload.master, workload.tokenizer)
    job = QuantizeJob(
        workload=workload,
        runtime=runtime,
        goal=goal,
        activations=activations,
        path=path,
        writer=writer,
        candidates=holding_weights(runtime, writer, workload.recipe, goal.dtype),
    )
    _check_destination(job, request)
    return job
