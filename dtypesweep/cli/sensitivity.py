"""The options of `sensitivity`."""

from functools import partial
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
    from dtypesweep.measure.request import WorkloadRequest
    from dtypesweep.measure.workloads import load_workload
    from dtypesweep.report.sensitivity_view import sensitivity_view

    reporter, dtypes = Reporter(chosen), select_dtypes(chosen["dtype"])
    if len(dtypes) != 1:
        raise InputError("sensitivity takes one --dtype")
    backend_request, by = reporter.backend_request(), chosen["by"]
    workload = load_workload(WorkloadRequest.of(chosen))
    reporter.protect(workload.files)
    verify = chosen["verify"]
    job = partial(measure, workload, dtypes[0], by, verify, backend_request, reporter.on_row())
    report = reporter.run(job, len(parts_of(workload, by)))
    reporter.finish(sensitivity_view(report))
