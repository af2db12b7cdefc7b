"""The commands for choosing a format: `list`, `bench`, `sensitivity` and `compare`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dtypesweep.arguments import check_limit, check_seed
from dtypesweep.cli import options
from dtypesweep.errors import InputError

if TYPE_CHECKING:
    from dtypesweep.jobs.bench import Subject


@click.command("list", cls=options.Command)
@options.output
def list_dtypes(**chosen: Any) -> None:
    """List the dtypes and their aliases."""
    from dtypesweep.cli.reporter import Reporter
    from dtypesweep.report.sweep_view import list_view

    Reporter(chosen).finish(list_view())


def _counts(option: str, text: str) -> list[int]:
    parts = re.split(r"\s*[x×,]\s*", text.strip().lower())
    if not all(re.fullmatch("[0-9]{1,10}", part) and int(part) for part in parts):
        raise InputError(f"{option} takes positive whole numbers, not {text!r}")
    return [int(part) for part in parts]


def _subject(chosen: dict[str, Any]) -> "Subject":
    from dtypesweep.formats.registry import select_dtypes
    from dtypesweep.formats.storage import parse_scale
    from dtypesweep.jobs.bench import linear_subject, model_subject, scan_subject
    from dtypesweep.jobs.workload import Request

    op, dtypes = chosen["op"], select_dtypes(chosen["dtypes"])
    if op == "model":
        options.refuse("to a model: use --op, or --batch and --seq-len", "shape", "tokens")
        request = Request(**{name: chosen[name] for name in (*options.REQUEST, "overrides")})
        return model_subject(request.load(), dtypes)
    options.refuse(f"to --op {op}", *options.INPUT, "model", "revision", "overrides")
    check_seed(seed := chosen["seed"] or 0)
    if op == "scan":
        options.refuse("to --op scan", "dtypes", "scale", "fit", "tokens", "kernels")
        return scan_subject(tuple(_counts("--shape", chosen["shape"] or "1x2048x5120")), seed)
    shape = tuple(_counts("--shape", chosen["shape"] or "16384x4096"))
    tokens = list(dict.fromkeys(_counts("--tokens", chosen["tokens"])))
    scale = parse_scale("group:128" if chosen["scale"] is None else chosen["scale"])
    return linear_subject(shape, tokens, dtypes, scale, chosen["fit"], seed)


@click.command(cls=options.Command)
@options.dtypes()
@click.option(
    "--op",
    type=options.choice("model", "linear", "scan"),
    default="model",
    help="A model's prefill and decode, or one operator.  [default: model]",
)
@click.option(
    "--shape",
    metavar="SIZES",
    help="linear: OUTPUTSxINPUTS (16384x4096). scan: BATCHxLENGTHxCHANNELS[xSTATES] (1x2048x5120).",
)
@click.option("--tokens", default="1", metavar="N[,N...]", help="For --op linear.  [default: 1]")
@click.option(
    "--repeats", type=click.IntRange(1, 10**6), metavar="N", help="[default: 5 to 30, by time]"
)
@options.request("mamba-130m")
@options.overrides
@options.place
@options.output
@options.plot
def bench(**chosen: Any) -> None:
    """Measure each dtype's speed, after verifying its result."""
    from dtypesweep.cli.reporter import Reporter
    from dtypesweep.jobs.bench import bench as measure
    from dtypesweep.report.analysis_views import bench_line, bench_view

    reporter = Reporter(chosen)
    choice, on_row, subject = reporter.choice(), reporter.on_row(bench_line), _subject(chosen)
    reporter.protect(subject.files)
    rows = len(subject.dtypes) * subject.trials_a_dtype
    report = reporter.run(lambda: measure(subject, choice, chosen["repeats"], on_row), rows)
    reporter.finish(bench_view(report))


@click.command(cls=options.Command)
@click.option("--dtype", "-dtype", default="int4", metavar="NAME", show_default=True)
@click.option(
    "--by",
    type=options.choice("kind", "layer"),
    default="kind",
    help="Round one kind of tensor at a time, or one layer.  [default: kind]",
)
@options.request(None)
@options.place
@options.verify
@options.output
@options.plot
def sensitivity(**chosen: Any) -> None:
    """Round one part of a model at a time, and rank the damage."""
    from dtypesweep.cli.reporter import Reporter
    from dtypesweep.formats.registry import select_dtypes
    from dtypesweep.jobs.sensitivity import parts_of
    from dtypesweep.jobs.sensitivity import sensitivity as measure
    from dtypesweep.jobs.workload import Request
    from dtypesweep.report.analysis_views import sensitivity_view

    reporter, dtypes = Reporter(chosen), select_dtypes(chosen["dtype"])
    if len(dtypes) != 1:
        raise InputError("sensitivity takes one --dtype")
    choice, by = reporter.choice(), chosen["by"]
    workload = Request(**{name: chosen[name] for name in options.REQUEST}).load()
    reporter.protect(workload.files)
    report = reporter.run(
        lambda: measure(workload, dtypes[0], by, chosen["verify"], choice, reporter.on_row()),
        len(parts_of(workload, by)),
    )
    reporter.finish(sensitivity_view(report))


@click.command(cls=options.Command)
@click.argument("a", type=click.Path(path_type=Path), metavar="A.json")
@click.argument("b", type=click.Path(path_type=Path), metavar="B.json")
@click.option(
    "--max-slowdown",
    type=options.percent,
    default="10",
    metavar="PERCENT",
    help="For bench: how much slower B may be, beyond the measured spread.  [default: 10]",
)
@options.junit
@options.output
def compare(**chosen: Any) -> None:
    """Compare two sweep, check or bench reports, and exit 1 on a regression."""
    from dtypesweep.cli.reporter import Reporter
    from dtypesweep.jobs.compare.command import compare as compare_reports
    from dtypesweep.jobs.compare.stored import StoredReport
    from dtypesweep.report.compare_view import compare_view

    reporter = Reporter(chosen)
    check_limit("max_slowdown", max_slowdown := chosen["max_slowdown"])
    a, b = StoredReport.read(chosen["a"]), StoredReport.read(chosen["b"])
    if a.command != "bench":
        options.refuse(f"to reports of `{a.command}`", "max_slowdown")
    reporter.finish(compare_view(reporter.run(lambda: compare_reports(a, b, max_slowdown))))
