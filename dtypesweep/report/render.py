"""A view as text, in each format. What came from a file is never read as markup."""

import csv
import io
import json
import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, fields, is_dataclass
from typing import TYPE_CHECKING, Any

from dtypesweep.commands.outcome import SCHEMA
from dtypesweep.report.view import Column, Table, View

if TYPE_CHECKING:
    from rich.table import Table as RichTable

_COLOURS = {"PASS": "green", "SAME": "green", "SKIP": "yellow", "UNVERIFIED": "yellow"}
_COLOURS |= dict.fromkeys(
    ("FAIL", "ERROR", "DIFFERS", "MISSING", "FAILS", "SKIPPED", "SLOWER"), "bold red"
)


def printable(text: str) -> str:
    """Gives one line, with no control character that a terminal would act on."""
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)


def _strict(value: object) -> Any:
    """Gives plain JSON, in which a number that is not finite is null."""
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(view: View) -> str:
    document = {"schema": SCHEMA, "command": view.command} | _strict(view.outcome)
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _csv_cell(value: object) -> object:
    if isinstance(value, dict | list | bool):
        return json.dumps(value)
    # A spreadsheet would run it as a formula.
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@")):
        value = f"'{value}"
    return printable(value) if isinstance(value, str) else value


def as_csv(view: View) -> str:
    outcome, text = view.outcome, io.StringIO()
    context = {"backend": outcome.backend, "complete": outcome.complete}
    names = [part.name for part in fields(view.record_type)]
    writer = csv.DictWriter(text, dict.fromkeys([*names, *context]), lineterminator="\n")
    writer.writeheader()
    for record in outcome.results if view.records is None else view.records:
        writer.writerow({k: _csv_cell(v) for k, v in (context | _strict(record)).items()})
    return text.getvalue()


def as_plain(view: View, lines_shown: int = 0) -> str:
    return "".join(f"{printable(line)}\n" for line in view.lines[lines_shown:] + view.closing)


def escaped(text: str) -> str:
    # An underscore within a word is no emphasis.
    return re.sub(r"[\\`*\[\]<>|~&$]|^#|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def as_markdown(view: View) -> str:
    paragraphs = [escaped(view.heading)] if view.heading else []
    for table in filter(lambda table: table.rows, view.tables):
        lines = [[escaped(column.title) for column in table.columns]]
        lines.append(["---:" if column.numeric else "---" for column in table.columns])
        lines += [[escaped(column.cell(row)) for column in table.columns] for row in table.rows]
        paragraphs += [escaped(table.title)] if table.title else []
        paragraphs.append("\n".join(f"| {' | '.join(cells)} |" for cells in lines))
    return "".join(f"{text}\n\n" for text in [*paragraphs, *map(escaped, view.notes)])[:-1]


def _rich_table(table: Table, view: View, width: int) -> "RichTable":
    from rich import box
    from rich.table import Table as RichTable
    from rich.text import Text

    # Tables with the same columns are measured together, so that they keep the same ones.
    rows = [row for other in view.tables if other.headings == table.headings for row in other.rows]
    widths = {c: max(map(len, [*c.title.split(), *map(c.cell, rows)])) for c in table.columns}

    def needed(columns: list[Column[Sequence[str]]]) -> int:
        return sum(widths[column] + 2 for column in columns) - 2

    columns = list(table.columns)
    for column in reversed(table.columns):
        if column.optional and needed(columns) > width:
            columns.remove(column)
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for column in columns:
        title = textwrap.fill(column.title, widths[column])
        side: Any = "right" if column.numeric else "left"
        drawn.add_column(Text(title), justify=side, overflow="fold", no_wrap=column.numeric)
    for row in table.rows:
        cells = (printable(column.cell(row)) for column in columns)
        drawn.add_row(*(Text(cell, _COLOURS.get(cell, "")) for cell in cells))
    return drawn


def as_table(view: View, styled: bool) -> str:
    """`styled` is for a terminal: its width and, unless NO_COLOR is set, its colours."""
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not styled:
        console = Console(width=120, color_system=None, markup=False, emoji=False)
    with console.capture() as capture:
        if view.heading:
            console.print(printable(view.heading), style="bold")
        for table in filter(lambda table: table.rows, view.tables):
            console.print(f"\n{printable(table.title)}" if table.title else "")
            console.print(_rich_table(table, view, console.width))
        for index, note in enumerate(view.notes):
            console.print("\n" * (index == 0) + printable(note))
    return "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines())
