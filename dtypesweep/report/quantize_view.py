"""How `quantize` looks."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path

from dtypesweep.commands.quantize.records import QuantizeReport
from dtypesweep.commands.sweep.records import Row
from dtypesweep.report import notes
from dtypesweep.report.columns import figure, label, size, with_interval
from dtypesweep.report.headings import after_bos, where
from dtypesweep.report.sweep_view import row_columns, row_line
from dtypesweep.report.view import Column, Table, View
from dtypesweep.runtimes import LLAMA_CPP
from dtypesweep.spec.tensors import kind_of, layer_of

RESCALED = "Outliers were moved between tensors, so the checkpoint's LoRA adapters do not fit."


@dataclass
class _Share:
    """The matrices of one kind that are in one dtype."""

    kind: str
    dtype: str
    scale: str | None
    layers: list[int]
    bytes: int = 0

    @property
    def layer_ranges(self) -> str:
        starts = [layer for layer in self.layers if layer - 1 not in self.layers]
        ends = [layer for layer in self.layers if layer + 1 not in self.layers]
        return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


def _shares(report: QuantizeReport) -> list[_Share]:
    shares: dict[tuple[str, str, str | None], _Share] = {}
    for name, dtype in report.plan.items():
        key = kind_of(name), dtype, report.plan_scales.get(name)
        share = shares.setdefault(key, _Share(*key, []))
        if (layer := layer_of(name)) is not None and layer not in share.layers:
            share.layers.append(layer)
        share.bytes += report.plan_bytes[name]
    kinds = [share.kind for share in shares.values()]
    return sorted(shares.values(), key=lambda share: kinds.index(share.kind))


def _share_line(share: _Share) -> str:
    layers = f" layers={share.layer_ranges}" if share.layers else ""
    scale = f" scale={share.scale}" if share.scale else ""
    return f"{share.kind:<10} dtype={share.dtype}{scale} bytes={share.bytes}{layers}"


def where_it_loads(report: QuantizeReport) -> list[str]:
    """For a ladder, a program that loads only some of the files is told of the first that fails."""
    files, lines = [file for file in (report, *report.files) if file.support], []
    for verdicts in zip(*(file.support for file in files), strict=True):
        shown = min(verdicts, key=lambda verdict: verdict.loads)
        loading = [Path(f.path or "").name for f, v in zip(files, verdicts, strict=True) if v.loads]
        if shown.loads or not loading:
            answer = "loads" if shown.loads else "does not load"
        else:
            answer = f"loads only {', '.join(loading)}"
        lines.append(f"{shown.program}: {answer}" + f" ({shown.note})" * bool(shown.note))
    return lines


def _verdict(report: QuantizeReport) -> list[str]:
    saved = [
        f"Saved {row.file}: {row.file_bytes:,} bytes, KL {row.kl:.3g}"
        for row in report.results
        if row.file
    ]
    saved += where_it_loads(report)
    if commands := [file.run_command for file in (report, *report.files) if file.run_command]:
        saved.append(f"Run {'one' if report.files else 'it'} with: {shlex.join(commands[0])}")
    if nearest := report.nearest_budget:
        if "max_size" in nearest:
            budget = f"--max-size {nearest['max_size']:.0f}{'B' * bool(report.files)}"
        else:
            # Rounded up, so that the figure that is shown can be met.
            step = 10.0 ** (math.floor(math.log10(nearest["max_kl"])) - 2)
            budget = f"--max-kl {math.ceil(1.01 * nearest['max_kl'] / step) * step:.3g}"
        which = "the tightest budget" if report.files else "that budget"
        return [
            *saved,
            f"Not saved: no file is within {which}. The nearest that can be met is {budget}",
        ]
    return saved or (["Not saved."] if report.backend else [])


def scoring(report: QuantizeReport) -> str:
    settings = report.settings
    kind = "sampled " if str(settings["text"]).startswith("seed:") else ""
    scored = f"scored on {settings['windows']} × {settings['seq_len']} {kind}tokens"
    return f"{scored}{after_bos(report)} with {settings['activations']} activations"


def quantize_title(report: QuantizeReport) -> str:
    rounded = f"fit {report.settings['fit']}, calibration {report.settings['calibration']}"
    return f"{report.source}, {rounded}, {scoring(report)}"


def ladder_table(rows: list[Row]) -> Table:
    columns: list[Column[Row]] = [
        Column("file", lambda row: Path(row.file).name if row.file else "not saved", numeric=False),
        Column("size", lambda row: size(row.file_bytes or 0)),
        figure("bits a weight", "bits_per_weight", ".2f"),
        Column("KL", lambda row: with_interval(row.kl, row.kl_interval)),
        figure("same top token", "top1", ".1%", optional=True),
        figure("perplexity", "perplexity", ".4g", optional=True),
    ]
    return Table.of(columns, rows)


def quantize_view(report: QuantizeReport) -> View:
    shares, rows = _shares(report), report.results
    columns: list[Column[_Share]] = [label("matrix", "kind"), label("dtype", "dtype")]
    columns += [Column("scale", lambda share: share.scale or "", numeric=False)] * bool(
        report.plan_scales
    )
    columns += [Column("size", lambda share: size(share.bytes)), label("layers", "layer_ranges")]
    title = f"{quantize_title(report)}, on {where(report)}" if rows else ""
    facts = notes.weights_note(report) + notes.coverage_note(report, rows) if rows else []
    if draft := max(file.draft_bytes for file in (report, *report.files)):
        older = ", as older builds of llama.cpp need" * (report.runtime == LLAMA_CPP)
        most = "up to " * bool(report.files) + size(draft)
        facts.append(f"A draft (MTP) layer takes {most}, and --no-mtp leaves it out{older}.")
    if report.runtime != LLAMA_CPP and report.budgeted_bits:
        facts.append(
            f"The layers' linears take {report.budgeted_bits:.2f} bits a weight. The embedding and "
            "the head stay in 16."
        )
    facts += [f"{RESCALED} --no-rescale leaves them."] * report.rescaled
    facts += notes.master_note(report.master_perplexity)
    last = _verdict(report) + notes.ending(report)
    last += [f"{report.saved_work}."] if report.saved_work else []
    caveats = notes.fallback_notes((row.dtype, row.fallbacks) for row in rows) + notes.problems(
        report, "dtype"
    )
    read_back = Table.of(row_columns(report), rows, "The file, read back:") if rows else None
    tables = [Table.of(columns, shares), read_back] if read_back else []
    return View(
        "quantize",
        report,
        Row,
        [ladder_table(rows)] if report.files else tables,
        [*map(_share_line, shares), *map(row_line, rows)],
        heading=title,
        notes=caveats + facts + last,
        closing=[*filter(None, [title]), *facts, *last],
    )
