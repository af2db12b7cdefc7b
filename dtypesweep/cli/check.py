"""The options of `check`."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from dtypesweep.cli import files, options

_FOLDER = click.Path(file_okay=False, path_type=Path)


class _OperatorNames(click.Option):
    """Its help is made only when it is shown, since the operators are slow to import."""

    def get_help_record(self, context: click.Context) -> tuple[str, str] | None:
        from dtypesweep.verify.operators import OPERATORS

        self.help = f"{', '.join(OPERATORS)}."
        return super().get_help_record(context)


@click.command(cls=options.Command)
@options.dtypes("all,extended")
@click.option("--op", "ops", cls=_OperatorNames, multiple=True, metavar="OP[,OP...]")
@click.option(
    "--iterations",
    type=click.IntRange(1, 10**6),
    metavar="N",
    default=2,
    help="Runs of each check, which must agree bit for bit.  [default: 2]",
)
@options.place_or_every_gpu
@click.option(
    "--timeout",
    type=click.IntRange(1, 10**6),
    metavar="SECONDS",
    default=300,
    help="With --device all, fail a GPU that finishes no check for this long.  [default: 300]",
)
@click.option("--fail-on-skip", is_flag=True, help="Exit 1 if a check or the GPU is skipped.")
@click.option("--dump", type=_FOLDER, help="Save each failing check there.")
@click.option(
    "--replay", type=click.Path(path_type=Path), metavar="DIR", help="Run saved checks again."
)
@options.junit
@options.output
def check(**chosen: Any) -> None:
    """Check every operator and kernel variant against the reference."""
    if "numpy" not in sys.modules:
        # The references are small, and idle BLAS threads spin on the cores that compiling needs.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from dtypesweep.cli.reporter import Reporter
    from dtypesweep.commands.check import command, dump, suite
    from dtypesweep.commands.check.records import CheckRequest
    from dtypesweep.formats.registry import select_dtypes
    from dtypesweep.report.check_view import check_line, check_view

    every_gpu = chosen["device"] == options.EVERY_GPU
    if not every_gpu:
        options.refuse("without --device all", "timeout")
    # Every GPU needs what the first one does.
    reporter = Reporter(chosen | {"device": 0} if every_gpu else chosen, on_terminal="plain")
    backend_request = reporter.backend_request()
    on_row = reporter.on_row(partial(check_line, name_device=every_gpu))
    if chosen["replay"]:
        options.refuse("to --replay", "dtypes", "ops")
        jobs = suite.from_dump(chosen["replay"])
        reporter.protect(dump.files_of(chosen["replay"]))
    else:
        jobs = suite.select(select_dtypes(chosen["dtypes"]), chosen["ops"], backend_request.kernels)
        if not any(case.dtype for case, _ in jobs):
            options.refuse("to these operators", "dtypes")
    if chosen["dump"]:
        files.try_folder("--dump", chosen["dump"])

    request = CheckRequest(
        jobs, backend_request, chosen["iterations"], chosen["dump"], chosen["timeout"]
    )
    job = partial(
        command.check, request, every_gpu, chosen["fail_on_skip"], on_row, reporter.expect_rows
    )
    report = reporter.run(job, None)
    reporter.finish(check_view(report, name_devices=every_gpu))
