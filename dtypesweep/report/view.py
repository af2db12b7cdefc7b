"""How an outcome looks to a person, whatever the format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TYPE_CHECKING, Generic, TypeVar

from dtypesweep.commands.outcome import Outcome
from dtypesweep.verify.verdict import Status

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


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
