"""How `sensitivity` looks."""

from dtypesweep.commands.sensitivity import PartRow, SensitivityReport
from dtypesweep.report.columns import VERDICT, figure, label, size, with_interval
from dtypesweep.report.headings import describe_settings, where
from dtypesweep.report.lines import fallback_words, pairs, verdict
from dtypesweep.report.notes import ending, fallback_notes, master_note, problems, weights_note
from dtypesweep.report.positions import position_table, position_words
from dtypesweep.report.view import Column, Table, View


def _part_line(row: PartRow) -> str:
    words = pairs(row, bytes_saved="d", kl=".4g", kl_stderr=".2g", kl_per_megabyte=".4g")
    words += pairs(row, perplexity=".6g", top1=".4f", kl_p99=".4g", kl_max=".4g")
    words += position_words(row)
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
    tables = [Table.of(columns, rows), position_table([part], rows)]
    facts = ["A sweep rounds only matrices: it keeps A_log, D and conv1d in float32."]
    facts += weights_note(report)
    facts += master_note(report.master_perplexity)
    title = f"{sensitivity_title(report)}, on {where(report)}" if report.backend else ""
    facts = (facts if title else []) + ending(report)
    notes, closing = problems(report, "part") + facts, [*filter(None, [title]), *facts]
    notes = fallback_notes((row.part, row.fallbacks) for row in rows) + notes
    lines = [*map(_part_line, rows)]
    return View("sensitivity", report, PartRow, tables, lines, title, notes, closing)
