"""How `state` looks."""

from dtypesweep.commands.state import StateReport, StateRow
from dtypesweep.report.positions import position_table, position_words
from dtypesweep.report.sweep_view import (
    coverage_note,
    describe_settings,
    describe_windows,
    weights_note,
)
from dtypesweep.report.view import (
    VERDICT,
    Column,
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
    with_interval,
)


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
        return View("state", report, StateRow, [], [], notes=ending(report), closing=ending(report))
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
    title, tables = (
        f"{state_title(report)}, on {where(report)}",
        [Table.of(columns, rows), position_table(names, rows)],
    )
    notes = problems(report, "name") + facts
    return View(
        "state", report, StateRow, tables, [*map(state_line, rows)], title, notes, [title, *facts]
    )
