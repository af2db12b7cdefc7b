"""What has become slower between two runs of `bench`."""

from dtypesweep.commands.compare.records import Comparison
from dtypesweep.commands.compare.stored import StoredReport, require_same_settings, usable_number
from dtypesweep.commands.compare.verdicts import compare_verdicts
from dtypesweep.files import Json


def _name(row: Json) -> str:
    tokens = row.get("tokens") and f"tokens={row['tokens']}"
    return " ".join(str(part) for part in (row["dtype"], row.get("phase"), tokens) if part)


def _seconds(row: Json | None) -> float | None:
    seconds = usable_number((row or {}).get("seconds"))
    return seconds if seconds and seconds > 0 else None


def _compare_rows(name: str, a: Json | None, b: Json | None, max_slowdown: float) -> Comparison:
    row, before, after = compare_verdicts(name, a, b), _seconds(a), _seconds(b)
    if not (a and b and before) or row.status != "same":
        return row
    if after is None:
        row.status, row.message = "missing", "B has no time"
        return row
    spread = max(0, *(usable_number(side.get("spread")) or 0 for side in (a, b)))
    allowed = max_slowdown + 100 * spread
    row.slowdown_percent = 100 * (after / before - 1)
    row.share_of_tolerance = row.slowdown_percent / allowed if allowed else None
    if abs(row.slowdown_percent) > allowed:
        row.status = "slower" if after > before else "faster"
        row.message = f"{before:.4g} s became {after:.4g} s; {allowed:.3g}% is allowed"
    return row


def compare_benches(a: StoredReport, b: StoredReport, max_slowdown: float) -> list[Comparison]:
    before, after = a.rows(("dtype",), _name), b.rows(("dtype",), _name)
    require_same_settings(a, b)
    if not any(map(_seconds, before.values())):
        raise a.error("holds no time, so nothing could regress from it")
    return [_compare_rows(k, before.get(k), after.get(k), max_slowdown) for k in before | after]
