"""Which rows are worth considering, and which is best within a budget."""

import math
import re
from dataclasses import dataclass

from dtypesweep.arguments import check_limit, option
from dtypesweep.commands.sweep.records import Row
from dtypesweep.errors import InputError

_PREFIXES = "KMGT"


def parse_size(text: str) -> int:
    """`1.5GB` is in powers of 1000, and `1.5GiB` in powers of 1024."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+) ?(?:([KMGT])(I)?)?B?", text.strip().upper())
    if not match:
        raise InputError(f"{option('max_size')} must be like 800MB, 1.5GB or 2GiB, not {text!r}")
    power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
    return round(float(match[1]) * float(1024 if match[3] else 1000) ** power)


@dataclass(frozen=True)
class Budget:
    max_kl: float | None = None
    max_ppl_increase: float | None = None
    max_size: int | None = None

    def __post_init__(self) -> None:
        for name, limit in self.limits.items():
            check_limit(name, limit)

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name, limit in vars(self).items() if limit is not None}

    def admits(self, row: Row, master_perplexity: float) -> bool:
        increase = 100 * ((row.perplexity or math.inf) / master_perplexity - 1)
        used = {"max_kl": _kl(row), "max_ppl_increase": increase, "max_size": row.model_bytes}
        return all(used[name] <= limit for name, limit in self.limits.items())


def _kl(row: Row) -> float:
    return math.inf if row.kl is None else row.kl


def _candidates(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.status == "pass" and math.isfinite(_kl(row))]


def mark_frontier(rows: list[Row]) -> None:
    """A row is beaten by one that is no worse in size or KL, and better in one of them."""
    points = {(row.model_bytes, _kl(row)) for row in _candidates(rows)}
    for row in _candidates(rows):
        others = points - {(row.model_bytes, _kl(row))}
        row.pareto = not any(size <= row.model_bytes and kl <= _kl(row) for size, kl in others)


def recommend(rows: list[Row], budget: Budget, master_perplexity: float) -> str | None:
    within = [row for row in _candidates(rows) if budget.admits(row, master_perplexity)]
    if budget.limits.keys() == {"max_size"}:
        within.sort(key=lambda row: (_kl(row), row.model_bytes))
    else:
        within.sort(key=lambda row: (row.model_bytes, _kl(row)))
    return within[0].dtype if within else None


def unsettled_limits(rows: list[Row], budget: Budget, recommended: str | None) -> list[str]:
    """Warnings for the limits on quality that this much text cannot settle."""
    best = next((row for row in rows if row.dtype == recommended), None)
    largest = best.model_bytes if best else budget.limits.get("max_size", math.inf)
    # Only the recommended row and those that are smaller could change the answer.
    deciding = [r for r in _candidates(rows) if r is best or r.model_bytes <= largest - bool(best)]
    messages = []
    for name, field in ("max_kl", "kl_interval"), ("max_ppl_increase", "ppl_increase_interval"):
        if (limit := budget.limits.get(name)) is None:
            continue
        intervals = {row.dtype: getattr(row, field) for row in deciding}
        near = [
            f"{dtype} ({ends[0]:.3g} to {ends[1]:.3g})"
            for dtype, ends in intervals.items()
            if ends and ends[0] <= limit < ends[1]
        ]
        if near:
            messages.append(
                f"{option(name, limit)} lies inside the 95% interval of {', '.join(near)}, "
                "so more text could change the recommendation"
            )
        elif intervals and not any(intervals.values()):
            judged = f"{option(name)} is judged roughly"
            messages.append(f"one window gives no interval, so {judged}: score more text")
    return messages
