"""How `compile` looks."""

from dtypesweep.commands.compile import CompileReport, KernelRow
from dtypesweep.report.columns import figure, label
from dtypesweep.report.lines import pairs, verdict
from dtypesweep.report.notes import ending, problems
from dtypesweep.report.view import Column, Table, View


def _kernel_line(row: KernelRow) -> str:
    words = [row.target, row.kernel, row.dtype, row.variant]
    words += pairs(row, registers="d", spilled_bytes="d", shared_bytes="d", occupancy="d")
    return " ".join(filter(None, [*words, verdict(row)]))


def compile_view(report: CompileReport) -> View:
    columns: list[Column[KernelRow]] = [
        label("target", "target"),
        label("kernel", "kernel"),
        label("dtype", "dtype"),
        label("variant", "variant"),
        figure("regs", "registers", "d"),
        figure("spilled bytes", "spilled_bytes", "d"),
        figure("shared bytes", "shared_bytes", "d", optional=True),
        figure("occupancy", "occupancy", "d"),
    ]
    rows = report.results
    compiled = sum(row.status == "pass" for row in rows)
    spilling = sum(bool(row.spilled_bytes) for row in rows)
    summary = f"{compiled} kernels compiled, {len(rows) - compiled} failed, {spilling} spill"
    closing = [f"{summary}; nothing was run", *ending(report)]
    notes, lines = problems(report, "kernel") + closing, [*map(_kernel_line, rows)]
    return View("compile", report, KernelRow, [Table.of(columns, rows)], lines, "", notes, closing)
