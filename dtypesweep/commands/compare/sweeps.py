"""Whether two sweeps hold the same results."""

import math

from dtypesweep.commands.compare.records import Comparison
from dtypesweep.commands.compare.stored import StoredReport, require_same_settings, usable_number
from dtypesweep.files import Json
from dtypesweep.runtimes import FLOAT32

# Shares of the output's norm. A probe's random signs keep any error near the size of its norm.
TOLERANCE = 1e-4
# A checksum adds up errors of one sign, such as matrix cores' truncation: √n times their norm.
_CHECKSUM_BIAS = 1e-5
# The share by which the same outputs' figures may differ, and the gaps too small to count.
_SAME_FIGURE = 1e-2
_FIGURES = {
    "kl": 1e-6,
    "format_error": TOLERANCE,
    "perplexity": 0.0,
    "master_perplexity": 0.0,
    "top1": 0.05,
    "kl_p99": 1e-5,
    "kl_max": 1e-5,
}
# The same for losses, where two machines rightly round a few weights or activations apart.
_SIMILAR_LOSS = 0.2
_LOSSES = {"format_error": 0.0, "kl": 1e-6, "perplexity": 0.0}


def _has_usable_shape(row: Json) -> bool:
    shape = row.get("shape")
    if not isinstance(shape, list):
        return shape is None
    return len(shape) == 3 and all(type(size) is int and 0 < size < 2**40 for size in shape)


def _rows(report: StoredReport) -> dict[str, Json]:
    rows = report.rows(("dtype",), lambda row: str(row["dtype"]))
    if not all(map(_has_usable_shape, rows.values())):
        raise report.error("has no usable `results`")
    if len(rows) != len(report.content["results"]):
        raise report.error("has two rows for one dtype")
    if all(row["status"] == "error" for row in rows.values()):
        raise report.error("computed nothing")
    master = {"master_perplexity": report.content.get("master_perplexity")}
    return {dtype: {"activations": FLOAT32} | row | master for dtype, row in rows.items()}


def _figures(row: Json) -> dict[str, float]:
    probes = row.get("probes")
    named = {name: row.get(name) for name in ("checksum", "output_norm")}
    named |= {f"probe {i}": v for i, v in enumerate(probes if isinstance(probes, list) else [None])}
    numbers = {name: usable_number(value) for name, value in named.items()}
    return {name: math.nan if value is None else value for name, value in numbers.items()}


def _share_apart(a: Json, b: Json, name: str, relative: float, absolute: float = 0.0) -> float:
    """Gives how far apart two rows' figures are, as a share of what is allowed.

    An earlier release's report lacks some figures, and those are not compared.
    """
    if name not in a or name not in b or a[name] == b[name]:
        return 0.0
    first, second = usable_number(a.get(name)), usable_number(b.get(name))
    if first is None or second is None:
        return math.inf
    return abs(first - second) / (relative * max(abs(first), abs(second)) + absolute)


def _compare_losses(row: Comparison, a: Json, b: Json, cause: str) -> Comparison:
    shares = {k: _share_apart(a, b, k, _SIMILAR_LOSS, floor) for k, floor in _LOSSES.items()}
    worst = max(shares, key=shares.__getitem__)
    row.share_of_tolerance = shares[worst]
    row.status = "similar" if row.share_of_tolerance <= 1 else "differs"
    figures = (f"{usable_number(side.get(worst)) or math.nan:.3g}" for side in (a, b))
    loss = f"{worst} {' against '.join(figures)}"
    row.message = f"{cause}, so outputs cannot be compared, and only the loss is: {loss}"
    return row


def _compare_rows(a: Json, b: Json, calibrated: bool) -> Comparison:
    row = Comparison(name=a["dtype"], dtype=a["dtype"], status="differs")
    for side, result in ("A", a), ("B", b):
        if result["status"] not in ("pass", "unverified"):
            row.message = f"status is {result['status']} in {side}"
            return row
    calibrated &= a.get("scale") is not None and a.get("shape") == b.get("shape")
    if calibrated and a.get("weights_digest") != b.get("weights_digest"):
        return _compare_losses(row, a, b, "gptq gave other weights")
    for name in "shape", "weights_digest", "activations":
        if a.get(name) is None or a.get(name) != b.get(name):
            row.message = f"{name}: {a.get(name)} against {b.get(name)}"
            return row
    first, second = _figures(a), _figures(b)
    norm = max(first["output_norm"], second["output_norm"]) or 1.0
    allowed = dict.fromkeys(first | second, TOLERANCE * norm)
    allowed["checksum"] += _CHECKSUM_BIAS * norm * math.sqrt(math.prod(a["shape"]))
    gaps = {name: abs(first.get(name, math.nan) - second.get(name, math.nan)) for name in allowed}
    shares = {name: gaps[name] / limit for name, limit in allowed.items()}
    if a["activations"] != FLOAT32 and any(share > 1 for share in shares.values()):
        return _compare_losses(row, a, b, "some activations were rounded apart")
    shares |= {k: _share_apart(a, b, k, _SAME_FIGURE, floor) for k, floor in _FIGURES.items()}
    worst = max(shares, key=lambda name: math.inf if math.isnan(shares[name]) else shares[name])
    row.share_of_tolerance = shares[worst]
    if shares[worst] <= 1:
        row.status = "same"
    else:
        values = (
            f"{side[worst]:.9g}" if worst in side else str(whole.get(worst))[:60]
            for side, whole in ((first, a), (second, b))
        )
        row.message = f"{worst}: {' against '.join(values)}"
    return row


def compare_sweeps(a: StoredReport, b: StoredReport) -> list[Comparison]:
    rows_a, rows_b = _rows(a), _rows(b)
    require_same_settings(a, b)

    def compared(dtype: str) -> Comparison:
        if dtype in rows_a and dtype in rows_b:
            calibrated = a.content["settings"].get("fit") == "gptq"
            return _compare_rows(rows_a[dtype], rows_b[dtype], calibrated)
        message = f"only in {'A' if dtype in rows_a else 'B'}"
        return Comparison(name=dtype, dtype=dtype, status="missing", message=message)

    return [*map(compared, rows_a | rows_b)]
