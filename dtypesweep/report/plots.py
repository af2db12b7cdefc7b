"""Pictures of a sweep, a benchmark, a ranking, a state or a mix."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from dtypesweep.commands.bench.command import BenchReport, BenchRow
from dtypesweep.commands.outcome import Judged, Outcome
from dtypesweep.commands.quantize.records import QuantizeReport
from dtypesweep.commands.sensitivity import ALL_MATRICES, SensitivityReport
from dtypesweep.commands.state import StateReport
from dtypesweep.commands.sweep.records import Report, Row
from dtypesweep.formats.registry import set_of
from dtypesweep.formats.storage import Storage
from dtypesweep.measure.metrics import Stretch
from dtypesweep.report.bench_view import bench_title
from dtypesweep.report.columns import size
from dtypesweep.report.headings import describe_settings
from dtypesweep.report.quantize_view import quantize_title
from dtypesweep.report.render import printable
from dtypesweep.report.sensitivity_view import sensitivity_title
from dtypesweep.report.state_view import state_title
from dtypesweep.spec.tensors import kind_of, layer_of

_BLUE, _GREY, _ORANGE = "#1f5fa8", "#6b7078", "#d9730d"
_LINE_INCHES = 0.2
_MOST_CURVES = 10
# A cell of the mix that is narrower than this share of the picture has no room for a label.
_LABELLED_SHARE = 1 / 12
# The choice of a format is made at this width and under, so those get most of the picture.
_CHOICE_BITS = 8
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "text.parse_math": False,
    "axes.formatter.use_mathtext": False,
    "svg.hashsalt": "dtypesweep",
}


def _figure(title: str, outcome: Outcome, lines: int) -> Figure:
    figure = Figure(figsize=(9, max(4.5, 1.6 + _LINE_INCHES * lines)), layout="constrained")
    title += ", random weights" if outcome.settings.get("random_weights") else ""
    figure.suptitle(textwrap.fill(printable(title), 110), fontsize=10)
    return figure


def _log_axis(axes: Axes, which: str, base: int = 10) -> None:
    getattr(axes, f"set_{which}scale")("log", base=base)
    axis = getattr(axes, f"{which}axis")
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def _usable(row: Judged, value: float | None) -> bool:
    return row.status in ("pass", "unverified") and value is not None and math.isfinite(value)


def _named(row: Row | BenchRow) -> str:
    return f"{row.dtype} (extended)" if set_of(row.dtype) == "extended" else printable(row.dtype)


def _apart(heights: Sequence[float], gap: float) -> list[float]:
    """Gives falling heights within 0 to 1, moved as little as keeps them `gap` apart."""
    placed = list(heights)
    for i in range(1, len(placed)):
        placed[i] = min(placed[i], placed[i - 1] - gap)
    for i in reversed(range(len(placed))):
        placed[i] = max(placed[i], placed[i + 1] + gap if i + 1 < len(placed) else 0.01)
    return placed


# A point is (bits a weight, loss). Dtypes that agree in both share it.
Points = dict[tuple[float, float], list[Row]]


def _quality_panel(axes: Axes, points: Points, report: Report) -> None:
    _log_axis(axes, "y")
    axes.grid()
    unbeaten = sorted(point for point, same in points.items() if any(r.pareto for r in same))
    if unbeaten:
        axes.plot(*zip(*unbeaten, strict=True), color=_BLUE, lw=1, label="unbeaten in size and KL")

    def is_recommended(point: tuple[float, float]) -> bool:
        return any(row.dtype == report.recommended for row in points[point])

    def colour(point: tuple[float, float]) -> str:
        return _ORANGE if is_recommended(point) else _BLUE if point in unbeaten else _GREY

    for point, same in points.items():
        marker = "s" if same[0].file else "D" if same[0].extended else "o"
        axes.plot(*point, marker, color=colour(point), ms=5)
    low, high = map(math.log, axes.get_ylim())
    heights = [(math.log(y) - low) / (high - low) for _, y in points]
    gap = min(0.04, 0.97 / len(points))
    for (point, same), height in zip(points.items(), _apart(heights, gap), strict=True):
        axes.annotate(
            ", ".join(map(_named, same)) + " ← recommended" * is_recommended(point),
            point,
            (1.04, height),
            textcoords="axes fraction",
            va="center",
            color=colour(point),
            arrowprops={"arrowstyle": "-", "color": "#cfd3d9", "lw": 0.6, "relpos": (0, 0.5)},
            zorder=1,
        )


def _sweep(report: Report) -> Figure | None:
    by_kl = any(row.kl is not None for row in report.results)

    def loss(row: Row) -> float:
        value = row.kl if by_kl else row.format_error
        return math.nan if value is None else value

    # Below this a loss is float32's own rounding.
    floor = 1e-9 if by_kl else 1e-6
    narrow: Points = {}
    wide: Points = {}
    rows = (row for row in report.results if _usable(row, loss(row)))
    for row in sorted(rows, key=lambda row: (-max(loss(row), floor), row.bits_per_weight)):
        points = narrow if row.bits <= _CHOICE_BITS else wide
        points.setdefault((row.bits_per_weight, max(loss(row), floor)), []).append(row)
    if not (panels := [points for points in (narrow, wide) if points]):
        return None
    title = f"Quality against size: {describe_settings(report)}"
    figure = _figure(title, report, max(map(len, panels)) + 6)
    figure.set_figwidth(8 + 2 * len(panels))
    shares = [5, 1][: len(panels)]
    all_axes = figure.subplots(1, len(panels), width_ratios=shares, squeeze=False)[0]
    first, measure = all_axes[0], "KL from the master, nats" if by_kl else "format error"
    first.set(ylabel=f"{measure} (floored at {floor:g})")
    if limit := report.budget.get("max_kl"):
        first.axhline(limit, color=_ORANGE, lw=0.8, ls="--", label="--max-kl")
    for axes, points in zip(all_axes, panels, strict=True):
        if points is wide:
            _log_axis(axes, "x", 2)
        title = f"{_CHOICE_BITS} bits and under" if points is narrow else "Wider"
        axes.set(title=title, xlabel="bits a weight, with scales")
        _quality_panel(axes, points, report)
    if first.get_legend_handles_labels()[0]:
        first.legend(loc="lower left", frameon=False)
    return figure


def _bars(axes: Axes, names: list[str], values: list[float], texts: list[str]) -> None:
    axes.bar_label(axes.barh(names, values, color=_BLUE), texts, padding=3, fontsize=8)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.margins(x=0.45)
    axes.grid(axis="x")


def _bench(report: BenchReport) -> Figure | None:
    timed = [row for row in report.results if row.seconds]
    if not timed:
        return None
    names = list(dict.fromkeys(row.dtype for row in sorted(timed, key=lambda row: row.bits)))
    labels = [_named(next(row for row in timed if row.dtype == name)) for name in names]
    phases = list(dict.fromkeys((row.phase, row.tokens) for row in timed))
    figure = _figure(bench_title(report), report, len(names))
    panels = figure.subplots(1, len(phases), sharey=True, squeeze=False)[0]
    for axes, (phase, tokens) in zip(panels, phases, strict=True):
        times = {r.dtype: r.seconds or 0 for r in timed if (r.phase, r.tokens) == (phase, tokens)}
        factor, unit = (1e6, "µs") if min(times.values()) < 1e-3 else (1e3, "ms")
        values = [times.get(name, 0) * factor for name in names]
        _bars(axes, labels, values, [f"{value:.4g}" if value else "" for value in values])
        axes.set(title=f"{phase}, {tokens} token{'s' * (tokens != 1)}", xlabel=f"median, {unit}")
        axes.locator_params("x", nbins=4)
    return figure


def _sensitivity(report: SensitivityReport) -> Figure | None:
    rows = [row for row in report.results if _usable(row, row.kl)]
    if not rows:
        return None
    figure = _figure(sensitivity_title(report), report, len(rows))
    ranking, growth = figure.subplots(1, 2)
    rates = [row.kl_per_megabyte or 0 for row in rows]
    texts = [f"KL {row.kl:.2g}, saves {size(row.bytes_saved)}" for row in rows]
    _bars(ranking, [row.part for row in rows], rates, texts)
    ranking.set_xlim(0, 2.3 * max(rates) or 1)
    ranking.locator_params("x", nbins=4)
    ranking.set(title="Ranking", xlabel="KL for each MB saved")
    for row in sorted(rows, key=lambda row: -(row.kl or 0))[:_MOST_CURVES]:
        colour = "black" if row.part == ALL_MATRICES else None
        growth.plot(*_curve(row.by_position), "o-", ms=3, label=row.part, color=colour)
    worst = f", worst {_MOST_CURVES}" * (len(rows) > _MOST_CURVES)
    _finish_growth(growth, f"KL by position{worst}")
    return figure


def _curve(stretches: list[Stretch]) -> tuple[list[int], list[float]]:
    return [part.last + 1 for part in stretches], [max(part.kl, 1e-12) for part in stretches]


def _finish_growth(axes: Axes, title: str) -> None:
    _log_axis(axes, "x", 2)
    _log_axis(axes, "y")
    low, high = map(math.log10, axes.get_ylim())
    axes.set_ylim(10.0 ** math.floor(low), 10.0 ** math.ceil(high))
    axes.set(title=title, xlabel="tokens into the window", ylabel="KL, nats")
    axes.grid()
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _state(report: StateReport) -> Figure | None:
    if not (rows := [row for row in report.results if _usable(row, row.kl)]):
        return None
    figure = _figure(state_title(report), report, len(rows) + 2)
    axes, dtypes = figure.subplots(), [*dict.fromkeys(row.dtype for row in rows)]
    for row in sorted(rows, key=lambda row: -row.by_position[-1].kl):
        style, colour = "o-" if row.rounding == "nearest" else "x--", f"C{dtypes.index(row.dtype)}"
        name = f"{row.name}, {size(row.state_bytes)}"
        axes.plot(*_curve(row.by_position), style, ms=4, label=name, color=colour)
    _finish_growth(axes, "KL from a float32 state, by position")
    return figure


def _mix(report: QuantizeReport) -> Figure | None:
    """Draws a cell for each matrix, coloured by its dtype, from the fewest bits to the most."""
    if not report.results:
        return None
    kinds = list(dict.fromkeys(map(kind_of, report.plan)))
    dtypes = sorted(set(report.plan.values()), key=lambda name: Storage.of(name).nbytes(1, 256))
    shades = colormaps["viridis"](np.linspace(0.1, 0.95, len(dtypes)))
    colours = dict(zip(dtypes, shades, strict=True))
    layers = 1 + max(layer_of(name) or 0 for name in report.plan)
    row = report.results[0]
    bits = f"{row.bits_per_weight:.2f} bits a weight"
    summary = f"{size(row.file_bytes or 0)}, {bits}, KL {row.kl:.3g}"
    figure = _figure(f"{summary}: {quantize_title(report)}", report, 0)
    axes = figure.subplots()
    cells = {(layer_of(k), kinds.index(kind_of(k))): dtype for k, dtype in report.plan.items()}
    for (layer, place), dtype in cells.items():
        start, width = (0, layers) if layer is None else (layer, 1)
        axes.barh(place, width, 0.9, start - 0.5, color=colours[dtype], edgecolor="white")
        if width / layers >= _LABELLED_SHARE:
            ink = "white" if sum(colours[dtype][:3]) < 1.4 else "black"
            axes.text(start + width / 2 - 0.5, place, dtype, ha="center", va="center", color=ink)
    axes.set(xlabel="layer", xlim=(-0.5, layers - 0.5), ylim=(len(kinds) - 0.5, -0.5))
    axes.set_yticks(range(len(kinds)), kinds)
    axes.locator_params("x", integer=True)
    keys = [Patch(color=colour, label=dtype) for dtype, colour in colours.items()]
    axes.legend(handles=keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _ladder(report: QuantizeReport) -> Figure | None:
    points = sorted(
        {
            (r.file_bytes or 0, r.kl or 0, r.bits_per_weight)
            for r in report.results
            if r.file and r.kl
        }
    )
    if not points:
        return None
    figure = _figure(quantize_title(report), report, 0)
    axes = figure.subplots()
    axes.plot([point[0] for point in points], [point[1] for point in points], marker="o")
    for file_bytes, kl, bits in points:
        text = f"{bits:.2f} bits, KL {kl:.3g}"
        axes.annotate(text, (file_bytes, kl), (6, 6), textcoords="offset points")
    axes.set(xlabel="file size", ylabel="KL divergence")
    axes.xaxis.set_major_formatter(lambda value, _: size(round(value)))
    _log_axis(axes, "y")
    axes.margins(0.2)
    return figure


def draw(outcome: Outcome) -> Figure | None:
    """Gives None when no row has a figure to show."""
    with rc_context(_STYLE):
        if isinstance(outcome, QuantizeReport):
            return _ladder(outcome) if outcome.files else _mix(outcome)
        if isinstance(outcome, StateReport):
            return _state(outcome)
        if isinstance(outcome, BenchReport):
            return _bench(outcome)
        if isinstance(outcome, SensitivityReport):
            return _sensitivity(outcome)
        return _sweep(outcome) if isinstance(outcome, Report) else None


def picture(outcome: Outcome, kind: str) -> bytes | None:
    if (figure := draw(outcome)) is None:
        return None
    content = io.BytesIO()
    with rc_context(_STYLE):
        figure.savefig(content, format=kind, dpi=130, metadata={"Date": None})
    return content.getvalue()
