"""How the sweep and its dry run look."""

import shlex
from collections.abc import Sequence
from typing import Protocol, TypeVar

from dtypesweep.backends.vendors import is_gpu
from dtypesweep.commands.outcome import Outcome
from dtypesweep.commands.sweep.dry_run import Size, Sizes
from dtypesweep.commands.sweep.records import Report, Row
from dtypesweep.formats.registry import set_of
from dtypesweep.report.columns import VERDICT, figure, label, size, with_interval
from dtypesweep.report.headings import describe_settings, where
from dtypesweep.report.lines import dtype_counts, fallback_words, other_counts, pairs, verdict
from dtypesweep.report.notes import (
    coverage_note,
    ending,
    fallback_notes,
    master_note,
    problems,
    view_without_rows,
    weights_note,
)
from dtypesweep.report.view import Column, Table, View
from dtypesweep.runtimes import FLOAT32
from dtypesweep.spec.smoke import SMOKE

_SET_TITLES = {
    "all": "",
    "extended": "Extended formats, which are not among the 34:",
    "gguf": "GGUF's block formats, which are not among the 34:",
    "iq": "GGUF's codebook formats, which are not among the 34:",
    None: "Others, which are not among the 34:",
}
_BITS_PER_WEIGHT = figure("bits a weight", "bits_per_weight", ".2f", optional=True)
_WEIGHT_SIZE: Column[Row | Size] = Column("weight size", lambda row: size(row.weight_bytes))
_MODEL_SIZE: Column[Row | Size] = Column("model size", lambda row: size(row.model_bytes))


class OfDtype(Protocol):
    @property
    def dtype(self) -> str: ...


DtypeRow = TypeVar("DtypeRow", bound=OfDtype)


def split_tables(columns: Sequence[Column[DtypeRow]], rows: Sequence[DtypeRow]) -> list[Table]:
    in_set = {key: [row for row in rows if set_of(row.dtype) == key] for key in _SET_TITLES}
    return [Table.of(columns, in_set[key], title) for key, title in _SET_TITLES.items()]


def row_line(row: Row) -> str:
    words = [f"{row.dtype:<10}"]
    if row.shape:
        words.append("shape=[{} {} {}]".format(*row.shape))
    words += pairs(row, checksum=".8g", bits="d", format_error=".3g", kernel_error=".3g")
    words += pairs(row, weight_bytes="d", perplexity=".6g", perplexity_stderr=".2g")
    words += pairs(row, kl=".6g", kl_stderr=".2g", top1=".4f", kl_p99=".4g", kl_max=".4g")
    words += pairs(row, file_bytes="d") + fallback_words(row.fallbacks)
    words += pairs(row, activations="s") if row.activations != FLOAT32 else []
    return " ".join([*words, verdict(row)])


def summary_line(outcome: Outcome, rows: list[Row]) -> str:
    counts, settings = dtype_counts(row.dtype for row in rows if not row.file), outcome.settings
    parts = [f"Mamba dtypes={counts['all']}"]
    parts += [f"extended formats={counts['extended']}"] if counts["extended"] else []
    parts += other_counts(counts)
    parts += [f"files={files}"] if (files := sum(bool(row.file) for row in rows)) else []
    activations = ",".join(dict.fromkeys(row.activations for row in rows)) or FLOAT32
    parts += [f"activations={activations}", "parameters=native dtype", f"backend={outcome.backend}"]
    parts += [f"model={outcome.source}", f"scale={settings['scale']}"]
    parts += [f"fit={settings['fit']}"] if settings["fit"] != "absmax" else []
    parts += [f"calibration={settings['calibration']}"] if "calibration" in settings else []
    parts += [f"held matrices={len(settings['set'])}"] if settings["set"] else []
    parts += ["weights=random"] if settings["random_weights"] else []
    if is_gpu(outcome.backend) and outcome.device:
        parts.append(f"device={outcome.device['name']}")
    return "; ".join(parts)


def _decision(report: Report) -> list[str]:
    if not (report.budget and report.complete):
        return []
    if report.master_is_chance:
        return ["Recommended: none. The master is no better than chance on this text."]
    best = next((row for row in report.results if row.dtype == report.recommended), None)
    if best is None:
        passing = [row for row in report.results if row.status == "pass"]
        nearest = []
        if passing:
            smallest = min(passing, key=lambda row: row.model_bytes)
            truest = min(passing, key=lambda row: row.kl or 0)
            nearest = [
                f"The smallest is {smallest.dtype} ({size(smallest.model_bytes)}), "
                f"and the lowest KL is {truest.dtype}'s ({truest.kl:.3g})."
            ]
        return ["Recommended: none. No passing dtype is within the budget.", *nearest]
    return [
        f"Recommended: {best.dtype} ({size(best.model_bytes)}, KL {best.kl:.3g}), stored with "
        f"{shlex.join(report.recommended_options or [])}, at --seq-len {report.settings['seq_len']}"
    ]


def row_columns(report: Outcome) -> list[Column[Row]]:
    name = Column[Row]("dtype", lambda row: row.dtype + " *" * bool(row.pareto), numeric=False)
    kernel_error = figure("kernel error", "kernel_error", ".1e")
    rounds = report.settings.get("activations", FLOAT32) != FLOAT32
    rounds |= any(getattr(row, "activations", FLOAT32) != FLOAT32 for row in report.results)
    names = [name, label("activations", "activations")] if rounds else [name]
    if report.settings["text"]:
        return [
            *names,
            _MODEL_SIZE,
            Column("perplexity", lambda r: with_interval(r.perplexity, r.perplexity_interval, 4)),
            Column("KL", lambda row: with_interval(row.kl, row.kl_interval)),
            figure("KL p99", "kl_p99", ".2g", optional=True),
            figure("KL max", "kl_max", ".2g", optional=True),
            figure("top-1", "top1", ".3f", optional=True),
            _BITS_PER_WEIGHT,
            figure("checksum", "checksum", ".8g", optional=True),
            figure("format error", "format_error", ".1e", optional=True),
            kernel_error,
            VERDICT,
        ]
    return [
        *names,
        figure("bits", "bits", "d"),
        _WEIGHT_SIZE,
        figure("checksum", "checksum", ".8g"),
        figure("format error", "format_error", ".2e"),
        *([] if report.settings["model"] == SMOKE else [figure("KL", "kl", ".2e", True)]),
        kernel_error,
        VERDICT,
    ]


def sweep_view(report: Report) -> View:
    if report.backend is None:
        return view_without_rows("sweep", report, Row)
    rows, facts, legend = report.results, coverage_note(report, report.results), []
    facts += master_note(report.master_perplexity)
    frontier = sorted((row for row in rows if row.pareto), key=lambda row: row.model_bytes)
    if frontier:
        legend = [
            "± is a 95% interval, for more text of this kind.",
            "* Every other row is larger, or has more KL, or equals it in both.",
        ]
    unbeaten = [f"Unbeaten in size and KL: {', '.join(row.dtype for row in frontier)}"]
    last = _decision(report) + ending(report)
    return View(
        "sweep",
        report,
        Row,
        split_tables(row_columns(report), rows),
        [row_line(row) for row in rows],
        heading=f"{describe_settings(report)}, on {where(report)}",
        notes=legend
        + fallback_notes((row.dtype, row.fallbacks) for row in rows)
        + weights_note(report)
        + facts
        + problems(report, "dtype")
        + last,
        closing=[summary_line(report, rows), *facts, *(unbeaten if frontier else []), *last],
    )


def sizes_view(sizes: Sizes) -> View:
    columns: list[Column[Size]] = [label("dtype", "dtype"), figure("bits", "bits", "d")]
    columns += [_BITS_PER_WEIGHT, _WEIGHT_SIZE, _MODEL_SIZE]
    styles = {"bits": "d", "bits_per_weight": ".4g", "weight_bytes": "d", "model_bytes": "d"}
    summary = f"{describe_settings(sizes)}: {sizes.parameters:,} parameters; nothing was run"
    return View(
        "sweep",
        sizes,
        Size,
        split_tables(columns, sizes.sizes),
        [
            " ".join([f"{row.dtype:<10}", *pairs(row, **styles), *fallback_words(row.fallbacks)])
            for row in sizes.sizes
        ],
        heading=summary,
        notes=fallback_notes((row.dtype, row.fallbacks) for row in sizes.sizes),
        closing=[summary],
        records=sizes.sizes,
    )
