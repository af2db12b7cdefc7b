"""Makes a sweep's row, for a dtype or for a saved file."""

from dataclasses import replace

from dtypesweep.arrays import Array
from dtypesweep.commands.sweep.records import Row
from dtypesweep.formats.registry import DType
from dtypesweep.measure.evaluate import Evaluation
from dtypesweep.measure.workload import Workload
from dtypesweep.models.stored import Recipe
from dtypesweep.runtimes.base import SavedModel


def sized_row(recipe: Recipe, dtype: DType) -> Row:
    model = recipe.model(dtype)
    return Row(
        dtype=dtype.name,
        bits=dtype.bits,
        extended=dtype.extended,
        scale=recipe.storage(dtype).scale,
        weight_bytes=model.weight_bytes,
        bits_per_weight=model.bits_per_weight,
        model_bytes=model.model_bytes,
        fallbacks=model.fallbacks,
    )


def file_row(name: str, file: SavedModel) -> Row:
    matrices = file.decoded.matrices
    weight_bytes = sum(file.tensor_bytes[matrix] for matrix in matrices)
    bits = 8 * weight_bytes / sum(file.decoded.tensors[matrix].size for matrix in matrices)
    return Row(
        dtype=name,
        bits=round(bits),
        extended=True,
        scale=None,
        weight_bytes=weight_bytes,
        bits_per_weight=bits,
        model_bytes=sum(file.tensor_bytes.values()),
        file=str(file.path),
        file_bytes=file.file_bytes,
    )


def measured(
    row: Row, workload: Workload, evaluation: Evaluation, master_scores: Array | None
) -> Row:
    figures = workload.figures(evaluation.scores, master_scores)
    row = replace(row, shape=workload.shape, weights_digest=evaluation.digest, **figures)
    row.status, row.message, row.kernel_error = evaluation.outcome
    row.verified = evaluation.verdict.coverage if evaluation.verdict else None
    return row
