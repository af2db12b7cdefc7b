"""How `bench` looks."""

from dtypesweep.commands.bench.command import BenchReport, BenchRow
from dtypesweep.report.columns import ABSENT, VERDICT, figure, label
from dtypesweep.report.headings import describe_settings, where
from dtypesweep.report.lines import fallback_words, pairs, verdict
from dtypesweep.report.notes import ending, fallback_notes, problems, weights_note
from dtypesweep.report.sweep_view import split_tables
from dtypesweep.report.view import Column, View


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    factor, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * factor:.4g} {unit}"


def bench_line(row: BenchRow) -> str:
    words = pairs(row, phase="s", tokens="d", seconds=".4g", spread=".3f", tokens_per_second=".5g")
    words += pairs(row, gb_per_second=".4g", bandwidth_share=".3f", tflops=".4g")
    words += pairs(row, kernel_error=".2g") + fallback_words(row.fallbacks)
    return " ".join([f"{row.dtype:<10}", *words, verdict(row)])


def bench_title(report: BenchReport) -> str:
    subject = describe_settings(report) if "scale" in report.settings else report.source
    return f"{subject}, on {where(report)}, {report.kernels} kernels"


def bench_view(report: BenchReport) -> View:
    if report.backend is None:
        return View("bench", report, BenchRow, [], [], notes=ending(report), closing=ending(report))
    columns: list[Column[BenchRow]] = [
        label("dtype", "dtype"),
        label("phase", "phase"),
        figure("tokens", "tokens", "d"),
        Column("median", lambda row: _duration(row.seconds)),
        figure("spread", "spread", ".0%"),
        figure("tokens/s", "tokens_per_second", ",.0f", optional=True),
        figure("GB/s", "gb_per_second", ",.1f"),
        figure("of peak", "bandwidth_share", ".0%"),
        figure("TFLOP/s", "tflops", ".3g", optional=True),
        VERDICT,
    ]
    if peak := report.bandwidth_gb_per_second:
        facts = [f"Peak: this device read {peak:,.1f} GB/s in this run.", *weights_note(report)]
    else:
        facts = ["This device keeps no time, so results were verified but not timed."]
    facts = (facts if report.results else []) + ending(report)
    tables, title = split_tables(columns, report.results), bench_title(report)
    lines, notes = [*map(bench_line, report.results)], problems(report, "dtype") + facts
    notes = fallback_notes((row.dtype, row.fallbacks) for row in report.results) + notes
    return View("bench", report, BenchRow, tables, lines, title, notes, [title, *facts])
