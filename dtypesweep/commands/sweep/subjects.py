"""What a sweep is to run: a model for each dtype and each saved file, with its row."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dtypesweep.arguments import option
from dtypesweep.commands.sweep.records import Row
from dtypesweep.commands.sweep.rows import file_row, sized_row
from dtypesweep.errors import InputError, collecting_warnings
from dtypesweep.formats.registry import DType
from dtypesweep.measure.request import PathLike
from dtypesweep.measure.workload import Workload
from dtypesweep.models.stored import Recipe, StoredModel
from dtypesweep.runtimes import ACTIVATIONS, FLOAT32, LLAMA_CPP, find_runtime
from dtypesweep.runtimes.base import SavedModel


@dataclass(frozen=True)
class Subject:
    """`row` has what is known before the model is run."""

    row: Row
    model: StoredModel


def choose_activations(asked: str | None, default: str) -> str:
    if asked not in (None, *ACTIVATIONS):
        raise InputError(f"activations must be {' or '.join(ACTIVATIONS)}, not {asked!r}")
    return asked or default


def sweep_activations(asked: str | None, gguf: Sequence[PathLike]) -> str:
    """By default, a file is scored as its runtime computes it."""
    return choose_activations(asked, LLAMA_CPP if gguf else FLOAT32)


def _dtype_subject(recipe: Recipe, dtype: DType, activations: str) -> Subject:
    """A dtype that the runtime lacks keeps float32."""
    row, model = sized_row(recipe, dtype), recipe.model(dtype)
    if activations != FLOAT32:
        formats = find_runtime(activations).input_formats(model.master, model.storages)
        if formats is not None:
            return Subject(replace(row, activations=activations), model.with_activations(formats))
    return Subject(row, model)


def file_subject(name: str, file: SavedModel, activations: str) -> Subject:
    formats = {} if activations == FLOAT32 else file.activations
    row = replace(file_row(name, file), activations=activations)
    return Subject(row, StoredModel.unrounded(file.decoded).with_activations(formats))


def _file_subjects(workload: Workload, paths: list[Path], activations: str) -> list[Subject]:
    """A row is named after its file, or its whole path where two are alike."""
    names, subjects = Counter(path.name for path in paths), []
    for path in paths:
        file = find_runtime(LLAMA_CPP).read(path, workload.master, workload.tokenizer)
        workload.files.extend(file.decoded.files)
        name = path.name if names[path.name] == 1 else str(path)
        subjects.append(file_subject(name, file, activations))
    return subjects


def sweep_subjects(
    workload: Workload, dtypes: list[DType], files: Sequence[PathLike], activations: str
) -> list[Subject]:
    """Adds the files that it reads, and its warnings, to the workload's."""
    if files or activations != FLOAT32:
        workload.require_language(option("gguf") if files else option("activations", activations))
    subjects = [_dtype_subject(workload.recipe, dtype, activations) for dtype in dtypes]
    if files:
        with collecting_warnings(workload.warnings):
            subjects += _file_subjects(workload, [*dict.fromkeys(map(Path, files))], activations)
    if all(subject.row.activations != activations for subject in subjects):
        raise InputError(
            f"{option('activations', activations)} cannot apply, as {activations} has none of "
            "these "
            f"dtypes: try {option('dtype', 'gguf')}"
        )
    return subjects
