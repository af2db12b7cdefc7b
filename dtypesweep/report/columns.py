"""Figures as text, and the columns of tables that hold them."""

import math

from dtypesweep.commands.outcome import Judged
from dtypesweep.report.view import Column

ABSENT = "-"


def number(value: float | None, style: str) -> str:
    return ABSENT if value is None else format(value, style)


def figure(title: str, name: str, style: str, optional: bool = False) -> Column[object]:
    return Column(title, lambda row: number(getattr(row, name), style), optional=optional)


def label(title: str, name: str, optional: bool = False) -> Column[object]:
    return Column(title, lambda row: getattr(row, name) or ABSENT, False, optional)


VERDICT: Column[Judged] = Column("verdict", lambda row: row.status.upper(), numeric=False)


def with_interval(value: float | None, ends: tuple[float, float] | None, digits: int = 3) -> str:
    """Appends the distance to the interval's upper end, as a share of the value, rounded up."""
    text = number(value, f".{digits}g")
    if not (value and ends and math.isfinite(ends[1] / value)):
        return text
    share = math.ceil(100 * (ends[1] / value - 1))
    return f"{text} ±{share}%" if share < 1000 else f"{text} ±999%+"


def size(count: int) -> str:
    """Writes a count of bytes in powers of 1000."""
    power = min(int(math.log10(abs(count) or 1)) // 3, 4)
    return f"{count / 1000**power:.4g} {' kMGT'[power].strip()}B"
