"""How `state` looks."""

from dtypesweep.commands.state import StateReport, StateRow
from dtypesweep.report.columns import VERDICT, figure, label, size, with_interval
from dtypesweep.report.headings import describe_settings, describe_windows, where
from dtypesweep.report.lines import pairs, verdict
from dtypesweep.report.notes import coverage_note, ending, problems, view_without_rows, weights_note
from dtypesweep.report.positions import position_table, position_words
from dtypesweep.report.view import Column, Table, View


def state_line(row: StateRow) -> str:
    words = pairs(row, rounding="s", state_bytes="d", kl=".4g", kl_stderr=".2g", perplexity=".6g")
    words += pairs(row, top1=".4f", kl_p99=".4g", kl_max=".4g", kernel_error=".2g")
    return " ".join([f"{row.dtype:<10}", *words, *position_words(row), verdict(row)])


def state_title(report: StateReport) -> str:
    if (weights := report.settings["weights"]) == "float32" and not report.settings["set"]:
        return f"The state's dtype: {report.source}, {describe_windows(report)}"
    return f"The state's dtype, with {weights} weights: {describe_settings(report)}"


def state_view(report: StateReport) -> View:
    if report.backend is None:
        return view_without_rows("state", report, StateRow)
    rows, names = report.results, [label("dtype", "dtype"), label("rounding", "rounding")]
    columns: list[Column[StateRow]] = [
        *names,
        Column("state size", lambda row: size(row.state_bytes)),
        Column("KL", lambda row: with_interval(row.kl, row.kl_interval)),
        figure("perplexity", "perplexity", ".5g"),
        figure("KL p99", "kl_p99", ".2g", optional=True),
        figure("KL max", "kl_max", ".2g", optional=True),
        figure("top-1", "top1", ".3f", optional=True),
        VERDICT,
    ]
    baseline = f"KL is against a float32 state, of {size(report.master_state_bytes)} a sequence"
    if report.master_perplexity:
        baseline += f" and perplexity {report.master_perplexity:.6g}"
    facts = [f"{baseline}.", *weights_note(report), *coverage_note(report, rows), *ending(report)]
    title = f"{state_title(report)}, on {where(report)}"
    tables = [Table.of(columns, rows), position_table(names, rows)]
    notes = problems(report, "name") + facts
    lines = [*map(state_line, rows)]
    return View("state", report, StateRow, tables, lines, title, notes, [title, *facts])
