"""The options of `doctor`."""

from typing import Any

import click

from dtypesweep.cli import options


@click.command(cls=options.Command)
@options.require_gpu
@options.output
def doctor(**chosen: Any) -> None:
    """Try each backend, and say how to cure what fails."""
    from dtypesweep.cli.reporter import Reporter
    from dtypesweep.commands.doctor import doctor as examine
    from dtypesweep.report.doctor_view import doctor_view

    reporter = Reporter(chosen, on_terminal="plain")
    report = reporter.run(examine)
    reporter.finish(doctor_view(report), no_gpu=chosen["require_gpu"] and not report.found_gpu)
