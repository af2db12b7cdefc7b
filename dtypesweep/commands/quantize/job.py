"""Everything that `quantize` can find out, and refuse, before the long work."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from dtypesweep.arguments import check_path, option
from dtypesweep.checkpoints.checkpoint import Checkpoint
from dtypesweep.checkpoints.gguf.blocks import GGML_NAMES
from dtypesweep.checkpoints.gguf.folding import folded
from dtypesweep.checkpoints.gguf.limits import refuse_unholdable
from dtypesweep.checkpoints.gguf.vocabulary import COMPANIONS, Vocabulary, read_vocabulary
from dtypesweep.checkpoints.gguf.writer import GgufFile
from dtypesweep.commands.quantize.records import Goal
from dtypesweep.errors import InputError, warn
from dtypesweep.files import same_file
from dtypesweep.formats.registry import DType, find_dtype
from dtypesweep.formats.storage import Storage
from dtypesweep.inputs.text import STANDARD_INPUT
from dtypesweep.inputs.tokenizer import find_tokenizer
from dtypesweep.measure.workload import PathLike, Workload, WorkloadRequest
from dtypesweep.rounding.spill import HELD_BYTES
from dtypesweep.spec.master import Master


@dataclass(frozen=True)
class QuantizeJob:
    workload: Workload
    # The workload's master as llama.cpp can hold it, which is what is rounded and written.
    master: Master
    goal: Goal
    path: Path
    file: GgufFile
    has_vocabulary: bool
    # The storages that each of the file's groups of matrices may take.
    candidates: dict[tuple[str, ...], list[Storage]]

    def sizes(self) -> list[list[int]]:
        """Gives each group's bytes in each of its candidates."""
        candidates = self.candidates.items()
        return [
            [self.file.group_bytes(group, each) for each in storages]
            for group, storages in candidates
        ]

    def extreme_size(self, largest: bool) -> int:
        return self.file.fixed_bytes + sum(
            max(each) if largest else min(each) for each in self.sizes()
        )


def _writable(dtype: DType) -> DType:
    if dtype.name not in GGML_NAMES:
        raise InputError(f"GGUF cannot hold {dtype.name}. It can hold {', '.join(GGML_NAMES)}")
    return dtype


def _candidates(workload: Workload, goal: Goal, group: tuple[str, ...]) -> list[Storage]:
    recipe = workload.recipe
    if len(pinned := {recipe.held.get(name) for name in group}) > 1:
        raise InputError(
            f"{option('overrides')}: a layer's experts are one tensor in GGUF, so {group[0]} and "
            "the like must all have one dtype"
        )
    free = [find_dtype(name) for name in ([goal.dtype] if goal.dtype else GGML_NAMES)]
    dtypes = [_writable(held)] if (held := pinned.pop()) else free
    columns = recipe.master.tensors[group[0]].shape[1]
    return [*dict.fromkeys(recipe.storage(dtype).for_columns(columns) for dtype in dtypes)]


def _vocabulary(request: WorkloadRequest, workload: Workload) -> Vocabulary | None:
    """Adds what it reads, and its doubts, to the workload's."""
    master = workload.master
    if not isinstance(master, Checkpoint) and request.tokenizer is None:
        return None

    def doubt(message: str) -> None:
        if message not in workload.warnings:
            workload.warnings.append(message)
            warn(message)

    tokenizer = find_tokenizer(master, request.tokenizer, doubt)
    companions = {name: path for name in COMPANIONS if (path := tokenizer.repository.find(name))}
    workload.files.extend([tokenizer.path, *companions.values()])
    return read_vocabulary(tokenizer.path, companions, master.architecture.vocabulary, doubt)


def require_room(folder: Path, size: int) -> None:
    """Takes the room for a moment, since a quota or a limit does not show in the free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            if (free := shutil.disk_usage(folder).free) < size:
                raise InputError(f"no room for {size:,} bytes in {folder}, which has {free:,} free")
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        raise InputError(f"cannot write {size:,} bytes in {folder}: {error.strerror}") from error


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


def prepare(request: WorkloadRequest, goal: Goal, save: PathLike) -> QuantizeJob:
    check_path("save", "" if save is None else save)
    path = Path(save)
    if os.path.exists(path) and not (os.path.isfile(path) and os.access(path, os.W_OK)):
        raise InputError(f"{option('save')}: {path} is read-only, or not a plain file")
    if goal.dtype is not None:
        _writable(find_dtype(goal.dtype))
        if request.calibration is not None and request.fit != "gptq":
            raise InputError(
                f"with one dtype, {option('calibration')} needs {option('fit', 'gptq')}"
            )
    workload = request.load()
    refuse_unholdable(workload.master)
    master, vocabulary = folded(workload.master), _vocabulary(request, workload)
    file = GgufFile(master, vocabulary)
    candidates = {group: _candidates(workload, goal, group) for group in file.groups}
    job = QuantizeJob(workload, master, goal, path, file, vocabulary is not None, candidates)
    _check_destination(job, request)
    return job
