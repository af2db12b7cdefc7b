"""Everything that `quantize` can find out, and refuse, before the long work."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from dtypesweep.arguments import check_path, option
from dtypesweep.checkpoints.gguf.folding import folded
from dtypesweep.checkpoints.gguf.limits import require_runnable
from dtypesweep.checkpoints.gguf.vocabulary import vocabulary_of
from dtypesweep.checkpoints.gguf.writer import GgufFile
from dtypesweep.commands.quantize.candidates import Candidates, holding_weights, writable
from dtypesweep.commands.quantize.destination import (
    require_gguf_name,
    require_replaceable,
    require_room,
)
from dtypesweep.commands.quantize.records import Goal
from dtypesweep.commands.sweep.subjects import choose_activations
from dtypesweep.errors import InputError, collecting_warnings
from dtypesweep.files import same_file
from dtypesweep.formats.registry import find_dtype
from dtypesweep.inputs.text import STANDARD_INPUT
from dtypesweep.measure.workload import PathLike, Workload, WorkloadRequest
from dtypesweep.rounding.spill import HELD_BYTES
from dtypesweep.spec.master import Master


@dataclass(frozen=True, kw_only=True)
class QuantizeJob:
    workload: Workload
    # The workload's master as llama.cpp can hold it, which is what is rounded and written.
    master: Master
    goal: Goal
    activations: str
    path: Path
    file: GgufFile
    candidates: Candidates

    def sizes(self) -> list[list[int]]:
        """Gives each group's bytes in each of its candidates."""
        candidates = self.candidates.items()
        return [
            [self.file.group_bytes(group, each) for each in storages]
            for group, storages in candidates
        ]

    @property
    def has_choices(self) -> bool:
        return any(len(storages) > 1 for storages in self.candidates.values())

    @property
    def nearest_size(self) -> dict[str, float] | None:
        """Gives the smallest budget that can be met, if the goal's size cannot."""
        least, most = self.extreme_size(largest=False), self.goal.max_size
        return {"max_size": least} if most is not None and most < least else None

    def extreme_size(self, largest: bool) -> int:
        return self.file.fixed_bytes + sum(
            max(each) if largest else min(each) for each in self.sizes()
        )


def _check_destination(job: QuantizeJob, request: WorkloadRequest) -> None:
    named = request.model, request.text, request.calibration, request.tokenizer
    inputs = [0 if name == STANDARD_INPUT else Path(name) for name in named if name]
    if any(same_file(job.path, read) for read in (*inputs, *job.workload.files)):
        raise InputError(f"{option('save')} would overwrite {job.path}, which this run reads")
    # The size for a KL is not known yet, and the file for it is checked again later.
    size = job.extreme_size(largest=False)
    if job.goal.max_size is not None:
        size = max(size, min(int(job.goal.max_size), job.extreme_size(largest=True)))
    require_room(job.path.resolve().parent, size)
    if size > HELD_BYTES and request.fit == "gptq":
        scratch = Path(tempfile.gettempdir())
        shared = scratch.stat().st_dev == job.path.resolve().parent.stat().st_dev
        require_room(scratch, size * (1 + shared))


def prepare(
    request: WorkloadRequest, goal: Goal, save: PathLike, activations: str | None
) -> QuantizeJob:
    check_path("save", "" if save is None else save)
    path, activations = Path(save), choose_activations(activations, has_files=True)
    require_replaceable(path)
    require_gguf_name(path)
    if goal.dtype is not None:
        writable(find_dtype(goal.dtype))
        if request.calibration is not None and request.fit != "gptq":
            raise InputError(
                f"with one dtype, {option('calibration')} needs {option('fit', 'gptq')}"
            )
    workload = request.load()
    require_runnable(workload.master)
    master, tokenizer = folded(workload.master), workload.tokenizer
    with collecting_warnings(workload.warnings):
        file = GgufFile(
            master, vocabulary_of(tokenizer, master.architecture.vocabulary) if tokenizer else None
        )
    job = QuantizeJob(
        workload=workload,
        master=master,
        goal=goal,
        activations=activations,
        path=path,
        file=file,
        candidates=holding_weights(master, workload.recipe, goal.dtype, [*file.groups]),
    )
    _check_destination(job, request)
    return job
