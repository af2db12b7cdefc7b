"""How `quantize` looks."""

import math
import shlex
from dataclasses import dataclass

from dtypesweep.commands.quantize.records import QuantizeReport
from dtypesweep.commands.sweep.records import Row
from dtypesweep.report import notes
from dtypesweep.report.columns import label, size
from dtypesweep.report.headings import after_bos, where
from dtypesweep.report.sweep_view import row_columns, row_line
from dtypesweep.report.view import Column, Table, View
from dtypesweep.spec.tensors import kind_of, layer_of


@dataclass
class _Share:
    """The matrices of one kind that are in one dtype."""

    kind: str
    dtype: str
    layers: list[int]
    bytes: int = 0

    @property
    def layer_ranges(self) -> str:
        starts = [layer for layer in self.layers if layer - 1 not in self.layers]
        ends = [layer for layer in self.layers if layer + 1 not in self.layers]
        return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


def _shares(report: QuantizeReport) -> list[_Share]:
    shares: dict[tuple[str, str], _Share] = {}
    for name, dtype in report.plan.items():
        share = shares.setdefault((kind_of(name), dtype), _Share(kind_of(name), dtype, []))
        if (layer := layer_of(name)) is not None and layer not in share.layers:
            share.layers.append(layer)
        share.bytes += report.plan_bytes[name]
    kinds = [kind for kind, _ in shares]
    return sorted(shares.values(), key=lambda share: kinds.index(share.kind))


def _share_line(share: _Share) -> str:
    layers = f" layers={share.layer_ranges}" if share.layers else ""
    return f"{share.kind:<10} dtype={share.dtype} bytes={share.bytes}{layers}"


def _verdict(report: QuantizeReport) -> list[str]:
    if nearest := report.nearest_budget:
        if "max_size" in nearest:
            budget = f"--max-size {nearest['max_size']:.0f}"
        else:
            # Rounded up, so that the figure that is shown can be met.
            step = 10.0 ** (math.floor(math.log10(nearest["max_kl"])) - 2)
            budget = f"--max-kl {math.ceil(1.01 * nearest['max_kl'] / step) * step:.3g}"
        nearest_met = f"The nearest that can be met is {budget}"
        return [f"Not saved: no file is within that budget. {nearest_met}"]
    if report.path is None or report.file_bytes is None:
        return ["Not saved."] if report.backend else []
    saved = f"Saved {report.path}: {report.file_bytes:,} bytes, KL {report.results[0].kl:.3g}"
    return [saved, f"Run it with: {shlex.join(report.run_command or [])}"]


def quantize_title(report: QuantizeReport) -> str:
    settings = report.settings
    kind = "sampled " if str(settings["text"]).startswith("seed:") else ""
    scored = f"scored on {settings['windows']} × {settings['seq_len']} {kind}tokens"
    scored += after_bos(report)
    scored += f" with {settings['activations']} activations"
    rounded = f"fit {settings['fit']}, calibration {settings['calibration']}"
    return f"{report.source}, {rounded}, {scored}"


def quantize_view(report: QuantizeReport) -> View:
    shares, rows = _shares(report), report.results
    columns: list[Column[_Share]] = [label("matrix", "kind"), label("dtype", "dtype")]
    columns += [Column("size", lambda share: size(share.bytes)), label("layers", "layer_ranges")]
    title = f"{quantize_title(report)}, on {where(report)}" if rows else ""
    facts = notes.weights_note(report) + notes.coverage_note(report, rows) if rows else []
    facts += notes.master_note(report.master_perplexity)
    last = _verdict(report) + notes.ending(report)
    caveats = notes.fallback_notes((row.dtype, row.fallbacks) for row in rows) + notes.problems(
        report, "dtype"
    )
    return View(
        "quantize",
        report,
        Row,
        [Table.of(columns, shares), Table.of(row_columns(report), rows, "The file, read back:")],
        [*map(_share_line, shares), *map(row_line, rows)],
        heading=title,
        notes=caveats + facts + last,
        closing=[*filter(None, [title]), *facts, *last],
    )
