"""What `quantize` is asked for, and what it reports. Fields are named as in the JSON."""

from dataclasses import dataclass, field

from dtypesweep.arguments import check_limit, option
from dtypesweep.commands.outcome import Outcome
from dtypesweep.commands.sweep.records import Row
from dtypesweep.errors import InputError


@dataclass(frozen=True)
class Goal:
    max_size: int | None = None
    max_kl: float | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in vars(self).values()) != 1:
            raise InputError(f"quantize takes one of {', '.join(map(option, vars(self)))}")
        check_limit("max_size", self.max_size)
        check_limit("max_kl", self.max_kl)

    @property
    def budget(self) -> dict[str, float]:
        limits = {"max_size": self.max_size, "max_kl": self.max_kl}
        return {name: limit for name, limit in limits.items() if limit is not None}


@dataclass(kw_only=True)
class QuantizeReport(Outcome):
    """`path` is None unless the file was saved."""

    results: list[Row] = field(default_factory=list)
    path: str | None = None
    file_bytes: int | None = None
    # Each matrix's dtype, and its size in that dtype.
    plan: dict[str, str] = field(default_factory=dict)
    plan_bytes: dict[str, int] = field(default_factory=dict)
    budget: dict[str, float] = field(default_factory=dict)
    # If the budget cannot be met, the nearest that can.
    nearest_budget: dict[str, float] | None = None
    master_perplexity: float | None = None
    run_command: list[str] | None = None

    @property
    def ok(self) -> bool:
        return super().ok and self.nearest_budget is None
