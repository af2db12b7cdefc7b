"""What `compare` reports. Fields are named as in the JSON."""

from dataclasses import dataclass, field
from typing import Literal

from dtypesweep.commands.outcome import Outcome
from dtypesweep.files import Json

Change = Literal[
    "same", "similar", "faster", "fixed", "new", "differs", "slower", "fails", "skipped", "missing"
]
_HARMLESS = "same", "similar", "faster", "fixed", "new"


@dataclass(kw_only=True)
class Comparison:
    dtype: str | None
    status: Change
    message: str | None = None
    # The largest difference, as a share of what is allowed.
    share_of_tolerance: float | None = None
    name: str
    slowdown_percent: float | None = None

    @property
    def is_regression(self) -> bool:
        return self.status not in _HARMLESS


@dataclass(kw_only=True)
class CompareReport(Outcome):
    results: list[Comparison] = field(default_factory=list)
    sides: list[Json] = field(default_factory=list)
    # The command that wrote both reports.
    compared: str

    @property
    def ok(self) -> bool:
        return not any(row.is_regression for row in self.results)
