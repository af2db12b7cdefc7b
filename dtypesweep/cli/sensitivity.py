"""The options of `sensitivity`."""

from typing import Any

import click

from dtypesweep.cli import options
from dtypesweep.errors import InputError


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
    from dtypesweep.commands.sensitivity import parts_of
    from dtypesweep.commands.sensitivity import sensitivity as measure
    from dtypesweep.formats.registry import select_dtypes
    from dtypesweep.measure.workload import WorkloadRequest
    from dtypesweep.report.sensitivity_view import sensitivity_view

    reporter, dtypes = Reporter(chosen), select_dtypes(chosen["dtype"])
    if len(dtypes) != 1:
        raise InputError("sensitivity takes one --dtype")
    backend_request, by = reporter.backend_request(), chosen["by"]
    workload = WorkloadRequest(**{name: chosen[name] for name in options.REQUEST}).load()
    reporter.protect(workload.files)
    report = reporter.run(
        lambda: measure(
            workload, dtypes[0], by, chosen["verify"], backend_request, reporter.on_row()
        ),
        len(parts_of(workload, by)),
    )
    reporter.finish(sensitivity_view(report))
