"""What a sweep is to run: a model for each dtype and each GGUF file, with its row."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dtypesweep.arguments import option
from dtypesweep.commands.sweep.records import Row
from dtypesweep.commands.sweep.rows import file_row, sized_row
from dtypesweep.errors import InputError, collecting_warnings
from dtypesweep.formats.activations import FLOAT32, LLAMA_CPP, check_activations
from dtypesweep.formats.registry import DType
from dtypesweep.measure.workload import PathLike, Workload
from dtypesweep.models.stored import Recipe, StoredModel

if TYPE_CHECKING:
    from dtypesweep.checkpoints.gguf.reader import GgufModel


@dataclass(frozen=True)
class Subject:
    """`row` has what is known before the model is run."""

    row: Row
    model: StoredModel


def choose_activations(asked: str | None, has_files: bool) -> str:
    """A file is for llama.cpp, so by default it is scored as llama.cpp runs it."""
    activations = (LLAMA_CPP if has_files else FLOAT32) if asked is None else asked
    check_activations(activations)
    return activations


def _dtype_subject(recipe: Recipe, dtype: DType, activations: str) -> Subject:
    """A dtype that llama.cpp lacks keeps float32."""
    row, model = sized_row(recipe, dtype), recipe.model(dtype)
    if activations == LLAMA_CPP:
        from dtypesweep.checkpoints.gguf.activations import input_formats

        if (formats := input_formats(model.master, model.storages)) is not None:
            return Subject(replace(row, activations=activations), model.with_activations(formats))
    return Subject(row, model)


def file_subject(name: str, file: "GgufModel", activations: str) -> Subject:
    formats = file.activations if activations == LLAMA_CPP else {}
    row = replace(file_row(name, file), activations=activations)
    return Subject(row, StoredModel.unrounded(file.decoded).with_activations(formats))


def _file_subjects(workload: Workload, paths: list[Path], activations: str) -> list[Subject]:
    """A row is named after its file, or its whole path where two are alike."""
    from dtypesweep.checkpoints.gguf.provenance import require_same_model
    from dtypesweep.checkpoints.gguf.reader import read_gguf

    names, subjects = Counter(path.name for path in paths), []
    for path in paths:
        file = read_gguf(path, workload.master)
        require_same_model(file, workload.master, workload.tokenizer)
        workload.files.extend(file.decoded.files)
        subjects.append(
            file_subject(path.name if names[path.name] == 1 else str(path), file, activations)
        )
    return subjects


def sweep_subjects(
    workload: Workload, dtypes: list[DType], files: Sequence[PathLike], activations: str
) -> list[Subject]:
    """Adds the files that it reads, and its warnings, to the workload's."""
    if activations != FLOAT32 and workload.master.is_smoke and not files:
        raise InputError(
            f"{option('activations', activations)} needs a language model: name one with "
            f"{option('model')}"
        )
    subjects = [_dtype_subject(workload.recipe, dtype, activations) for dtype in dtypes]
    if files:
        with collecting_warnings(workload.warnings):
            subjects += _file_subjects(workload, [*dict.fromkeys(map(Path, files))], activations)
    if all(subject.row.activations != activations for subject in subjects):
        raise InputError(
            f"{option('activations', activations)} cannot apply, as llama.cpp has none of these "
            f"dtypes: try {option('dtype', 'gguf')}"
        )
    return subjects
