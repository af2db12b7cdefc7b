"""A report as it was saved, by this version or an earlier one."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from dtypesweep.commands.outcome import SCHEMA
from dtypesweep.errors import InputError
from dtypesweep.files import Json, read_json_object

Key = TypeVar("Key", bound=Hashable)

_SETTINGS_WITHOUT_EFFECT = ("verify",)
# What a report that lacks these settings was measured with.
_BEFORE_THEY_WERE_SETTINGS: Json = {"bos": [], "activations": "float32"}


def usable_number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        return None
    return float(value)


@dataclass(frozen=True)
class StoredReport:
    path: Path
    content: Json

    @classmethod
    def read(cls, path: Path) -> "StoredReport":
        content = read_json_object(path, ": a report to compare is written with --output NAME.json")
        if content.get("schema") != SCHEMA:
            found = f"has schema {content['schema']!r}" if "schema" in content else "is no report"
            raise InputError(f"{path} {found}; this version reads schema {SCHEMA}")
        return cls(path, content)

    @property
    def command(self) -> str:
        return str(self.content.get("command", "sweep"))[:60]

    def error(self, complaint: str) -> InputError:
        return InputError(f"{self.path} {complaint}")

    def rows(self, text_fields: tuple[str, ...], key: Callable[[Json], Key]) -> dict[Key, Json]:
        """Gives the results of a run that finished. Each has a status and these fields, as text."""
        content, rows = self.content, self.content.get("results")
        if content.get("complete") is not True:
            cause = str(content.get("error") or "it was interrupted")[:300]
            raise self.error(f"is incomplete: {cause}")
        if not isinstance(rows, list) or not all(
            isinstance(row, dict) and all(type(row.get(k)) is str for k in ("status", *text_fields))
            for row in rows
        ):
            raise self.error("has no usable `results`")
        if not isinstance(content.get("settings"), dict):
            raise self.error("has no `settings`")
        if content.get("backend") is None or not rows:
            raise self.error("computed nothing")
        # Two checks can share a name, and then one that did not pass stands for both.
        not_passed = (row for row in rows if row["status"] != "pass")
        return {key(row): row for row in (*rows, *not_passed)}


def require_same_settings(a: StoredReport, b: StoredReport) -> None:
    first, second = (_BEFORE_THEY_WERE_SETTINGS | side.content["settings"] for side in (a, b))
    for name in dict.fromkeys(["model", *first, *second]):
        if name not in _SETTINGS_WITHOUT_EFFECT and first.get(name) != second.get(name):
            values = (repr(side[name]) if name in side else "unset" for side in (first, second))
            raise InputError(
                f"the reports differ in the setting {name!r} ({' against '.join(values)}), "
                "which changes the result"
            )
