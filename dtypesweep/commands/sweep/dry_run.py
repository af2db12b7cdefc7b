"""`--dry-run`: every dtype's size, from shapes alone."""

from dataclasses import dataclass, field, fields

from dtypesweep.commands.outcome import Outcome
from dtypesweep.commands.sweep.rows import sized_row
from dtypesweep.formats.registry import DType
from dtypesweep.measure.workload import recipe_settings
from dtypesweep.models.stored import Recipe


@dataclass(frozen=True)
class Size:
    dtype: str
    bits: int
    extended: bool
    scale: str | None
    weight_bytes: int
    bits_per_weight: float
    model_bytes: int
    fallbacks: dict[str, str]


@dataclass(kw_only=True)
class Sizes(Outcome):
    parameters: int
    sizes: list[Size] = field(default_factory=list)


def dry_run(dtypes: list[DType], recipe: Recipe) -> Sizes:
    rows = [vars(sized_row(recipe, dtype)) for dtype in dtypes]
    return Sizes(
        complete=True,
        source=recipe.master.source,
        settings=recipe_settings(recipe),
        warnings=list(recipe.master.warnings),
        parameters=sum(tensor.size for tensor in recipe.master.tensors.values()),
        sizes=[Size(*(row[part.name] for part in fields(Size))) for row in rows],
    )
