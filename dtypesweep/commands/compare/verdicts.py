"""How one row's verdict has changed, for `check` and `bench` alike."""

from dtypesweep.commands.compare.records import Change, Comparison
from dtypesweep.files import Json


def _verdict(row: Json | None) -> str | None:
    if row is None:
        return None
    return str(row["status"]) if row["status"] in ("pass", "skip") else "fail"


def compare_verdicts(name: str, a: Json | None, b: Json | None) -> Comparison:
    dtype, reason = (a or b or {}).get("dtype"), (b or {}).get("message")
    message = None if reason is None else str(reason)
    status: Change
    match _verdict(a), _verdict(b):
        case _, None:
            status, message = "missing", "only in A"
        case "fail", "fail":
            status, message = "same", f"fails in both: {message}"
        case _, "fail":
            status = "fails"
        case "pass" | "fail", "skip":
            status = "skipped"
        case None, _:
            status, message = "new", None
        case "fail" | "skip", "pass":
            status = "fixed"
        case _:
            status, message = "same", None
    return Comparison(name=name, dtype=dtype and str(dtype), status=status, message=message)
