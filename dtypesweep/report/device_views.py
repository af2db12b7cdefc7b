"""`doctor` and `compile`."""

from dtypesweep.jobs.doctor import Diagnosis, DoctorReport
from dtypesweep.jobs.precompile import CompileReport, KernelRow
from dtypesweep.report.view import (
    Table,
    View,
    ending,
    figure,
    label,
    pairs,
    problems,
    size,
    verdict,
)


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
