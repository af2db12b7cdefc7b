"""How `compare` looks."""

from collections import Counter

from dtypesweep.commands.compare.records import CompareReport, Comparison
from dtypesweep.files import Json
from dtypesweep.report.columns import VERDICT, figure, label
from dtypesweep.report.lines import pairs, verdict
from dtypesweep.report.view import Column, Table, TestCase, View


def _side(letter: str, side: Json) -> str:
    device: Json = side["device"] if isinstance(side["device"], dict) else {}
    versions: Json = side["versions"] if isinstance(side["versions"], dict) else {}
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{letter}: {side['backend']}, {device.get('name')} ({listed})"


def _summary(report: CompareReport) -> str:
    rows, counts = report.results, Counter(row.status for row in report.results)
    if report.compared == "sweep":
        similar = f", and {counts['similar']} more lose about as much" if counts["similar"] else ""
        return f"{counts['same']} of {len(rows)} dtypes agree{similar}"
    regressions = sum(row.is_regression for row in rows)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    return f"{regressions or 'No'} regression{'s' * (regressions != 1)} ({tally})"


def _line(row: Comparison) -> str:
    figures = pairs(row, slowdown_percent="+.1f", share_of_tolerance=".3g")
    return " ".join([f"{row.name:<10}", *figures, verdict(row)])


def compare_view(report: CompareReport) -> View:
    rows, compared = report.results, report.compared
    figures = {
        "sweep": [figure("of tolerance", "share_of_tolerance", ".1%")],
        "bench": [figure("slower by, %", "slowdown_percent", "+.1f")],
    }
    name = label("dtype" if compared == "sweep" else compared, "name")
    columns: list[Column[Comparison]] = [name, VERDICT, *figures.get(compared, [])]
    columns.append(label("difference", "message"))
    # Of a thousand checks, only those that changed or still fail are worth reading.
    shown = [r for r in rows if compared != "check" or r.status not in ("same", "new") or r.message]
    closing = [_side(*side) for side in zip("AB", report.sides, strict=True)] + [_summary(report)]
    cases = [
        TestCase(compared, row.name, "fail" if row.is_regression else "pass", verdict(row))
        for row in rows
    ]
    tables, lines = [Table.of(columns, shown)], [*map(_line, shown)]
    return View("compare", report, Comparison, tables, lines, "", closing, closing, cases=cases)
