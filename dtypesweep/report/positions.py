"""KL by position in the window, as `sensitivity` and `state` show it."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from dtypesweep.measure.metrics import Stretch
from dtypesweep.report.view import Column, Table


class ByPosition(Protocol):
    by_position: list[Stretch]


Measured = TypeVar("Measured", bound=ByPosition)


def position_words(row: ByPosition) -> list[str]:
    stretches = ",".join(f"{s.first}-{s.last}:{s.kl:.3g}" for s in row.by_position)
    return [f"kl_by_position={stretches}"] if stretches else []


def position_table(names: Sequence[Column[Measured]], rows: Sequence[Measured]) -> Table:
    """On a narrow terminal the middle stretches go, and the first and last stay."""
    measured = [row for row in rows if row.by_position]
    stretches = measured[0].by_position if measured else []

    def column(index: int, stretch: Stretch) -> Column[Measured]:
        title, optional = f"{stretch.first}-{stretch.last}", stretch is not stretches[-1]
        return Column(title, lambda row: f"{row.by_position[index].kl:.1e}", optional=optional)

    columns = [*names, *(column(*numbered) for numbered in enumerate(stretches))]
    return Table.of(columns, measured, "KL by position in the window:")
