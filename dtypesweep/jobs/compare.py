"""`compare`: whether two sweep reports hold the same results."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dtypesweep.errors import InputError
from dtypesweep.jobs.records import SCHEMA, Outcome
from dtypesweep.weights.files import read_json_object

# Shares of the output's norm. A probe's random signs keep any error near the size of its norm.
TOLERANCE = 1e-4
# A checksum adds up errors of one sign, such as matrix cores' truncation: √n times their norm.
_CHECKSUM_BIAS = 1e-5
_SETTINGS_WITHOUT_EFFECT = ("verify",)


@dataclass(kw_only=True)
class Comparison:
    dtype: str
    status: str
    message: str | None = None
    # The largest difference, as a share of what is allowed.
    share_of_tolerance: float | None = None


@dataclass(kw_only=True)
class CompareReport(Outcome):
    results: list[Comparison] = field(default_factory=list)
    sides: list[dict[str, Any]] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(row.status == "same" for row in self.results)


def _is_row(row: Any) -> bool:
    if not (isinstance(row, dict) and all(type(row.get(k)) is str for k in ("dtype", "status"))):
        return False
    shape = row.get("shape")
    if not isinstance(shape, list):
        return shape is None
    return len(shape) == 3 and all(type(size) is int and 0 < size < 2**40 for size in shape)


def read_report(path: Path) -> dict[str, Any]:
    report = read_json_object(path, ": a report to compare is written with --output NAME.json")
    if report.get("schema") != SCHEMA:
        found = f"has schema {report['schema']!r}" if "schema" in report else "is no report"
        raise InputError(f"{path} {found}; this version reads schema {SCHEMA}")
    if report.get("command", "sweep") != "sweep":
        raise InputError(f"{path} is from `{report['command']}`, and only sweeps can be compared")
    if report.get("complete") is False:
        cause = str(report.get("error") or "it was interrupted")[:300]
        raise InputError(f"{path} is incomplete: {cause}")
    rows = report.get("results")
    if not (isinstance(rows, list) and all(map(_is_row, rows))):
        raise InputError(f"{path} has no usable `results`")
    if not isinstance(report.get("settings"), dict):
        raise InputError(f"{path} has no `settings`")
    if report.get("backend") is None or all(row["status"] == "error" for row in rows):
        raise InputError(f"{path} computed nothing")
    if report.get("complete") is not True:
        raise InputError(f"{path} is incomplete: its sweep did not finish")
    if len({row["dtype"] for row in rows}) != len(rows):
        raise InputError(f"{path} has two rows for one dtype")
    return report


def _figures(row: dict[str, Any]) -> dict[str, float]:
    probes = row.get("probes")
    named: dict[str, Any] = {name: row.get(name) for name in ("checksum", "output_norm")}
    named |= {f"probe {i}": v for i, v in enumerate(probes if isinstance(probes, list) else [None])}
    usable = {k: v for k, v in named.items() if type(v) in (int, float) and abs(v) < 1e300}
    return dict.fromkeys(named, math.nan) | usable


def _compare_rows(a: dict[str, Any], b: dict[str, Any]) -> Comparison:
    row = Comparison(dtype=a["dtype"], status="differs")
    for side, result in ("A", a), ("B", b):
        if result["status"] not in ("pass", "unverified"):
            row.message = f"status is {result['status']} in {side}"
            return row
    for name in "shape", "weights_digest":
        if a.get(name) is None or a.get(name) != b.get(name):
            row.message = f"{name}: {a.get(name)} against {b.get(name)}"
            return row
    first, second = _figures(a), _figures(b)
    norm = max(first["output_norm"], second["output_norm"]) or 1.0
    allowed = dict.fromkeys(first | second, TOLERANCE * norm)
    allowed["checksum"] += _CHECKSUM_BIAS * norm * math.sqrt(math.prod(a["shape"]))
    shares = {
        name: abs(first.get(name, math.nan) - second.get(name, math.nan)) / limit
        for name, limit in allowed.items()
    }
    worst = max(shares, key=lambda name: math.inf if math.isnan(shares[name]) else shares[name])
    row.share_of_tolerance = shares[worst]
    if shares[worst] <= 1:
        row.status = "same"
    else:
        values = (f"{side.get(worst, math.nan):.9g}" for side in (first, second))
        row.message = f"{worst}: {' against '.join(values)}"
    return row


def compare(first: Path, second: Path) -> CompareReport:
    a, b = read_report(first), read_report(second)
    settings = dict.fromkeys(["model", *a["settings"], *b["settings"]])
    for name in (name for name in settings if name not in _SETTINGS_WITHOUT_EFFECT):
        if (ours := a["settings"].get(name)) != (theirs := b["settings"].get(name)):
            raise InputError(
                f"the reports differ in the setting {name!r} ({ours!r} against {theirs!r}), "
                "which changes the result"
            )
    sides = [{k: side.get(k) for k in ("backend", "device", "versions")} for side in (a, b)]
    report = CompareReport(complete=True, settings=a["settings"], sides=sides)
    rows_a, rows_b = ({row["dtype"]: row for row in side["results"]} for side in (a, b))
    for dtype in rows_a | rows_b:
        if dtype in rows_a and dtype in rows_b:
            report.results.append(_compare_rows(rows_a[dtype], rows_b[dtype]))
        else:
            message = f"only in {'A' if dtype in rows_a else 'B'}"
            report.results.append(Comparison(dtype=dtype, status="missing", message=message))
    return report
