"""The words of a plain line."""

from collections import Counter
from collections.abc import Iterable

from dtypesweep.commands.outcome import Judged
from dtypesweep.formats.registry import set_of


def pairs(row: object, **styles: str) -> list[str]:
    """Gives `name=value` for each field that has a value."""
    values = {name: getattr(row, name) for name in styles}
    return [f"{k}={v:{styles[k]}}" for k, v in values.items() if v is not None]


def verdict(row: Judged) -> str:
    return row.status.upper() + (f" ({row.message})" if row.message else "")


def fallback_words(fallbacks: dict[str, str]) -> list[str]:
    listed = ",".join(f"{kind}:{dtype}" for kind, dtype in fallbacks.items())
    return [f"fallbacks={listed}"] if listed else []


def dtype_counts(names: Iterable[str]) -> Counter[str | None]:
    """Counts by set. None stands for a dtype that is in no set."""
    return Counter(map(set_of, set(names)))


def other_counts(counts: Counter[str | None]) -> list[str]:
    titles = {"gguf": "gguf formats", "iq": "iq formats", None: "other formats"}
    return [f"{title}={counts[key]}" for key, title in titles.items() if counts[key]]
