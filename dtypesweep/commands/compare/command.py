"""Compares two reports in the way that suits the command that wrote them."""

from dtypesweep.commands.compare.benches import compare_benches
from dtypesweep.commands.compare.checks import compare_checks
from dtypesweep.commands.compare.records import CompareReport
from dtypesweep.commands.compare.stored import StoredReport
from dtypesweep.commands.compare.sweeps import compare_sweeps
from dtypesweep.errors import InputError


def compare(a: StoredReport, b: StoredReport, max_slowdown: float) -> CompareReport:
    if a.command != b.command:
        raise InputError(f"{a.path} is from `{a.command}`, and {b.path} from `{b.command}`")
    match a.command:
        case "sweep":
            results = compare_sweeps(a, b)
        case "check":
            results = compare_checks(a, b)
        case "bench":
            results = compare_benches(a, b, max_slowdown)
        case _:
            raise a.error(f"is from `{a.command}`; sweep, check and bench can be compared")
    sides = [{k: side.content.get(k) for k in ("backend", "device", "versions")} for side in (a, b)]
    settings = a.content["settings"]
    return CompareReport(
        complete=True, settings=settings, results=results, sides=sides, compared=a.command
    )
