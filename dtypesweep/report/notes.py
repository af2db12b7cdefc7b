"""The sentences above and below a table, which several commands share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dtypesweep.commands.outcome import Outcome
from dtypesweep.commands.state import StateRow
from dtypesweep.commands.sweep.records import Row
from dtypesweep.report.view import View
from dtypesweep.spec.smoke import SMOKE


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


def master_note(perplexity: float | None) -> list[str]:
    return [f"Master perplexity: {perplexity:.6g}"] if perplexity else []


@dataclass(frozen=True)
class NoRecord:
    """Stands for the rows of a run that ended before it had any."""


def view_without_rows(command: str, outcome: Outcome, record_type: type = NoRecord) -> View:
    lines = ending(outcome)
    return View(command, outcome, record_type, [], [], notes=lines, closing=lines)


_RANDOM_WEIGHTS = "The weights are seeded and random, in a published model's shapes."


def weights_note(outcome: Outcome) -> list[str]:
    return [_RANDOM_WEIGHTS] if outcome.settings.get("random_weights") else []


def coverage_note(report: Outcome, rows: Sequence[Row | StateRow]) -> list[str]:
    checked = next((row.verified for row in rows if row.verified), None)
    if report.settings["verify"] == "off":
        return ["Verified: nothing (--verify off)."]
    if checked is None or report.settings["model"] == SMOKE:
        return []
    extent = f"up to {checked.matrix_rows} rows" if checked.matrix_rows else "all rows"
    return [
        f"Verified: {checked.layers} of {checked.of_layers} layers, the embedding and the head; "
        f"{checked.tokens} of {checked.of_tokens} tokens; {extent} of each matrix; "
        f"a whole layer of each kind{'' if checked.whole_layers else ', with the master weights'}."
    ]
