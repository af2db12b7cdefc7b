"""`check`, `doctor` and `compile`."""

from collections import Counter

from dtypesweep.formats.registry import EXTENDED
from dtypesweep.jobs.check.suite import CheckReport, CheckRow
from dtypesweep.jobs.doctor import Diagnosis, DoctorReport
from dtypesweep.jobs.precompile import CompileReport, KernelRow
from dtypesweep.report.view import (
    VERDICT,
    Table,
    View,
    ending,
    figure,
    label,
    pairs,
    problems,
    size,
    verdict,
    where,
)


def check_line(row: CheckRow) -> str:
    status = "FAIL" if row.status == "error" else row.status.upper()
    words = [status, row.target, row.name, *pairs(row, error=".2g")]
    return " ".join(words + ([f"({row.message})"] if row.message else []))


def _check_summary(report: CheckReport) -> str:
    counts = Counter(row.status for row in report.results)
    dtypes = {row.dtype for row in report.results if row.dtype}
    extended = len(dtypes & {dtype.name for dtype in EXTENDED})
    return (
        f"{counts['pass']} passed, {counts['fail'] + counts['error']} failed, "
        f"{counts['skip']} skipped; dtypes={len(dtypes) - extended}; "
        f"extended formats={extended}; {where(report)}"
    )


def check_view(report: CheckReport) -> View:
    columns = [VERDICT, label("check", "name"), figure("error", "error", ".1e")]
    closing = ([_check_summary(report)] if report.backend else []) + ending(report)
    failures = [check_line(row) for row in report.results if row.status in ("fail", "error")]
    lines = [check_line(row) for row in report.results]
    tables = [Table(columns, report.results)]
    return View("check", report, CheckRow, tables, lines, "", failures + closing, closing)


def _diagnosis_lines(row: Diagnosis) -> list[str]:
    device = row.device or {}
    details = [f"{key} {device[key]}" for key in ("target", "wave", "cores") if key in device]
    details += [size(device["memory_bytes"])] if "memory_bytes" in device else []
    details += ["integrated"] if device.get("integrated") else []
    name = f"device {device['index']}" if "index" in device else "device"
    error = row.kernel_error
    facts = {
        "library": row.library,
        "versions": ", ".join(f"{key} {value}" for key, value in row.versions.items()),
        name: device and f"{device['name']} ({', '.join(details)})",
        "test": error is not None and f"smoke block in int4, error {error:.1e}",
        "cause": row.message,
        "cure": row.cure,
    }
    lines = [f"  {key + ':':<10}{value}" for key, value in facts.items() if value]
    return [f"{row.backend}: {row.status.upper()}", *lines]


def doctor_view(report: DoctorReport) -> View:
    lines = [line for row in report.results for line in _diagnosis_lines(row)]
    lines.append(", ".join(f"{name} {version}" for name, version in report.versions.items()))
    lines += [f"code cache: {report.cache}", *(f"warning: {text}" for text in report.warnings)]
    return View("doctor", report, Diagnosis, [], lines, notes=lines)


def _kernel_line(row: KernelRow) -> str:
    words = [row.target, row.kernel, row.dtype, row.variant]
    words += pairs(row, registers="d", spilled_bytes="d", shared_bytes="d")
    return " ".join(filter(None, [*words, verdict(row)]))


def compile_view(report: CompileReport) -> View:
    columns = [
        label("target", "target"),
        label("kernel", "kernel"),
        label("dtype", "dtype"),
        label("variant", "variant"),
        figure("regs", "registers", "d"),
        figure("spilled bytes", "spilled_bytes", "d"),
        figure("shared bytes", "shared_bytes", "d", optional=True),
    ]
    rows = report.results
    compiled = sum(row.status == "pass" for row in rows)
    spilling = sum(bool(row.spilled_bytes) for row in rows)
    summary = f"{compiled} kernels compiled, {len(rows) - compiled} failed, {spilling} spill"
    closing = [f"{summary}; nothing was run", *ending(report)]
    notes, lines = problems(report, "kernel") + closing, [*map(_kernel_line, rows)]
    return View("compile", report, KernelRow, [Table(columns, rows)], lines, "", notes, closing)
