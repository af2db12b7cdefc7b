"""How an outcome looks to a person, whatever the format."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TYPE_CHECKING, Generic, TypeVar

from dtypesweep.commands.outcome import Judged, Outcome
from dtypesweep.formats.registry import set_of
from dtypesweep.verify.verdict import Status

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

ABSENT = "-"


Record = TypeVar("Record")
Shown = TypeVar("Shown", contravariant=True)


@dataclass(frozen=True)
class Column(Generic[Shown]):
    title: str
    cell: Callable[[Shown], str]
    numeric: bool = True
    # Left out of a table, last first, when the terminal is too narrow for them all.
    optional: bool = False


@dataclass(frozen=True)
class Table:
    """Cells as text. Each column here picks its cell from a row of them."""

    columns: Sequence[Column[Sequence[str]]]
    rows: list[list[str]]
    title: str

    @classmethod
    def of(
        cls, columns: Sequence[Column[Record]], rows: Sequence[Record], title: str = ""
    ) -> "Table":
        picking: list[Column[Sequence[str]]] = [
            Column(column.title, itemgetter(index), column.numeric, column.optional)
            for index, column in enumerate(columns)
        ]
        return cls(picking, [[column.cell(row) for column in columns] for row in rows], title)

    @property
    def headings(self) -> list[str]:
        return [column.title for column in self.columns]


@dataclass(frozen=True)
class TestCase:
    """A row as JUnit shows it."""

    group: str
    name: str
    status: Status
    message: str | None
    seconds: float | None = None


@dataclass(frozen=True)
class View:
    """Tables have `heading` above and `notes` below. Plain text is `lines`, then `closing`."""

    command: str
    outcome: Outcome
    record_type: "type[DataclassInstance]"
    tables: list[Table]
    lines: list[str]
    heading: str = ""
    notes: list[str] = field(default_factory=list)
    closing: list[str] = field(default_factory=list)
    # The records of the CSV, if they are not the outcome's results.
    records: Sequence[object] | None = None
    # What JUnit shows.
    cases: list[TestCase] = field(default_factory=list)
    properties: dict[str, object] = field(default_factory=dict)


def number(value: float | None, style: str) -> str:
    return ABSENT if value is None else format(value, style)


def figure(title: str, name: str, style: str, optional: bool = False) -> Column[object]:
    return Column(title, lambda row: number(getattr(row, name), style), optional=optional)


def label(title: str, name: str, optional: bool = False) -> Column[object]:
    return Column(title, lambda row: getattr(row, name) or ABSENT, False, optional)


VERDICT: Column[Judged] = Column("verdict", lambda row: row.status.upper(), numeric=False)


def with_interval(value: float | None, ends: tuple[float, float] | None, digits: int = 3) -> str:
    """Appends the distance to the interval's upper end, as a share of the value, rounded up."""
    text = number(value, f".{digits}g")
    if not (value and ends and math.isfinite(ends[1] / value)):
        return text
    share = math.ceil(100 * (ends[1] / value - 1))
    return f"{text} ±{share}%" if share < 1000 else f"{text} ±999%+"


def size(count: int) -> str:
    """Writes a count of bytes in powers of 1000."""
    power = min(int(math.log10(abs(count) or 1)) // 3, 4)
    return f"{count / 1000**power:.4g} {' kMGT'[power].strip()}B"


def pairs(row: object, **styles: str) -> list[str]:
    """Gives `name=value` for each field that has a value."""
    values = {name: getattr(row, name) for name in styles}
    return [f"{k}={v:{styles[k]}}" for k, v in values.items() if v is not None]


def verdict(row: Judged) -> str:
    return row.status.upper() + (f" ({row.message})" if row.message else "")


def fallback_words(fallbacks: dict[str, str]) -> list[str]:
    listed = ",".join(f"{kind}:{dtype}" for kind, dtype in fallbacks.items())
    return [f"fallbacks={listed}"] if listed else []


def fallback_notes(rows: Iterable[tuple[str, dict[str, str]]]) -> list[str]:
    """Takes each row's name and fallbacks. Rows that fell back alike share a line."""
    alike: dict[str, dict[str, None]] = {}
    for name, fallbacks in rows:
        if text := ", ".join(f"{kind} to {dtype}" for kind, dtype in fallbacks.items()):
            alike.setdefault(text, {})[name] = None
    return [
        f"{', '.join(names)}: rows are not whole blocks, so these fell back: {text}."
        for text, names in alike.items()
    ]


def dtype_counts(names: Iterable[str]) -> Counter[str | None]:
    """Counts by set. None stands for a dtype that is in no set."""
    return Counter(map(set_of, set(names)))


def other_counts(counts: Counter[str | None]) -> list[str]:
    titles = {"gguf": "gguf formats", None: "other formats"}
    return [f"{title}={counts[key]}" for key, title in titles.items() if counts[key]]


def where(outcome: Outcome) -> str:
    device = outcome.device
    return f"{outcome.backend}: {device['name']} ({device['target']})" if device else "nowhere"


def problems(outcome: Outcome, name: str) -> list[str]:
    """Says why rows failed. Rows that failed for one reason share a line."""
    names: dict[str, list[str]] = {}
    for row in outcome.results:
        if row.message:
            names.setdefault(row.message, []).append(getattr(row, name))
    return [f"{', '.join(dict.fromkeys(rows))}: {message}" for message, rows in names.items()]


def ending(outcome: Outcome) -> list[str]:
    if outcome.error:
        return [f"ERROR: {outcome.error}"]
    return [] if outcome.complete else ["INCOMPLETE: interrupted"]


@dataclass(frozen=True)
class _NoRecord:
    pass


def unfinished_view(command: str, cause: str) -> View:
    outcome = Outcome(error=cause)
    lines = ending(outcome)
    return View(command, outcome, _NoRecord, [], [], notes=lines, closing=lines)
