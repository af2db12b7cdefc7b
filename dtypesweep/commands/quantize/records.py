"""What `quantize` reports. Fields are named as in the JSON."""

from dataclasses import dataclass, field

from dtypesweep.commands.outcome import Outcome
from dtypesweep.commands.sweep.records import Row
from dtypesweep.runtimes import LLAMA_CPP
from dtypesweep.runtimes.base import Support


@dataclass(kw_only=True)
class FileOutcome:
    """`path` is None unless the file was saved. Of a split file, it is the first part's."""

    path: str | None = None
    file_bytes: int | None = None
    parts: list[str] = field(default_factory=list)
    # Each matrix's dtype, and its size in that dtype.
    plan: dict[str, str] = field(default_factory=dict)
    plan_bytes: dict[str, int] = field(default_factory=dict)
    # What shares a scale, for each matrix whose dtype leaves that open.
    plan_scales: dict[str, str] = field(default_factory=dict)
    # Of the matrices that a budget in bits a weight counts.
    budgeted_bits: float | None = None
    # Of a draft (MTP) layer, which is no part of the plan.
    draft_bytes: int = 0
    budget: dict[str, float] = field(default_factory=dict)
    # If the budget cannot be met, the nearest that can.
    nearest_budget: dict[str, float] | None = None
    run_command: list[str] | None = None
    support: list[Support] = field(default_factory=list)


@dataclass(frozen=True)
class KeptWork:
    path: str
    bytes: int

    def __str__(self) -> str:
        place = f"{self.path} ({self.bytes:,} bytes)"
        return f"The work so far is in {place}, and the same command goes on from it"


@dataclass(kw_only=True)
class QuantizeReport(FileOutcome, Outcome):
    """A ladder's `path` is its folder, and `files` has the rest for each of its budgets."""

    runtime: str = LLAMA_CPP
    results: list[Row] = field(default_factory=list)
    files: list[FileOutcome] = field(default_factory=list)
    master_perplexity: float | None = None
    # Whether outliers were moved, by factors for some channels.
    rescaled: bool = False
    # What a run that did not finish left for the next one.
    saved_work: KeptWork | None = None

    @property
    def ok(self) -> bool:
        return super().ok and self.nearest_budget is None
