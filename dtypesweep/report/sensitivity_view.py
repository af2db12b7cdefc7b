"""How `sensitivity` looks."""

from dataclasses import replace

from dtypesweep.commands.sensitivity import PartRow, SensitivityReport
from dtypesweep.report.sweep_view import describe_settings, weights_note
from dtypesweep.report.view import (
    VERDICT,
    Column,
    Table,
    View,
    ending,
    fallback_notes,
    fallback_words,
    figure,
    label,
    pairs,
    problems,
    size,
    verdict,
    where,
    with_interval,
)


def _position_column(index: int, first: int, last: int) -> Column[PartRow]:
    def cell(row: PartRow) -> str:
        return f"{row.by_position[index].kl:.1e}"

    return Column(f"{first}-{last}", cell, optional=True)


def _part_line(row: PartRow) -> str:
    words = pairs(row, bytes_saved="d", kl=".4g", kl_stderr=".2g", kl_per_megabyte=".4g")
    words += pairs(row, perplexity=".6g", top1=".4f", kl_p99=".4g", kl_max=".4g")
    stretches = ",".join(f"{s.first}-{s.last}:{s.kl:.3g}" for s in row.by_position)
    words += [f"kl_by_position={stretches}"] if stretches else []
    words += fallback_words(row.fallbacks)
    return " ".join([f"{row.part.replace(' ', '_'):<12}", *words, verdict(row)])


def sensitivity_title(report: SensitivityReport) -> str:
    return f"{report.settings['dtype']}, one part at a time: {describe_settings(report)}"


def sensitivity_view(report: SensitivityReport) -> View:
    rows, part = report.results, label("part", "part")
    columns: list[Column[PartRow]] = [
        part,
        Column("saves", lambda row: size(row.bytes_saved)),
        Column("KL", lambda row: with_interval(row.kl, row.kl_interval)),
        figure("KL/MB saved", "kl_per_megabyte", ".3g"),
        figure("perplexity", "perplexity", ".5g", optional=True),
        figure("top-1", "top1", ".3f", optional=True),
        figure("KL p99", "kl_p99", ".2g", optional=True),
        figure("KL max", "kl_max", ".2g", optional=True),
        VERDICT,
    ]
    measured = [row for row in rows if row.by_position]
    stretches = measured[0].by_position if measured else []
    positions = [_position_column(i, s.first, s.last) for i, s in enumerate(stretches)]
    # On a narrow terminal the middle stretches go, and the first and last stay.
    positions[-1:] = [replace(column, optional=False) for column in positions[-1:]]
    tables = [
        Table.of(columns, rows),
        Table.of([part, *positions], measured, "KL by position in the window:"),
    ]
    facts = ["A sweep rounds only matrices: it keeps A_log, D and conv1d in float32."]
    facts += weights_note(report)
    if report.master_perplexity:
        facts.append(f"Master perplexity: {report.master_perplexity:.6g}")
    title = f"{sensitivity_title(report)}, on {where(report)}" if report.backend else ""
    facts = (facts if title else []) + ending(report)
    notes, closing = problems(report, "part") + facts, [*filter(None, [title]), *facts]
    notes = fallback_notes((row.part, row.fallbacks) for row in rows) + notes
    lines = [*map(_part_line, rows)]
    return View("sensitivity", report, PartRow, tables, lines, title, notes, closing)
