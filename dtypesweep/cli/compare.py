"""The options of `compare`."""

from pathlib import Path
from typing import Any

import click

from dtypesweep.arguments import check_limit
from dtypesweep.cli import options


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
    from dtypesweep.commands.compare.command import compare as compare_reports
    from dtypesweep.commands.compare.stored import StoredReport
    from dtypesweep.report.compare_view import compare_view

    reporter = Reporter(chosen)
    check_limit("max_slowdown", max_slowdown := chosen["max_slowdown"])
    a, b = StoredReport.read(chosen["a"]), StoredReport.read(chosen["b"])
    if a.command != "bench":
        options.refuse(f"to reports of `{a.command}`", "max_slowdown")
    reporter.finish(compare_view(reporter.run(lambda: compare_reports(a, b, max_slowdown))))
