"""The options of `compile`."""

from typing import Any

import click

from dtypesweep.cli import options


@click.command("compile", cls=options.Command)
@click.option(
    "--arch", multiple=True, required=True, metavar="TARGET[,...]", help="Such as gfx942 or sm_90."
)
@options.dtypes()
@click.option(
    "--scale",
    "scales",
    multiple=True,
    default=["tensor", "group:128"],
    metavar="tensor|channel|group:N",
    help="Repeatable.  [default: tensor and group:128]",
)
@options.output
def compile_kernels(**chosen: Any) -> None:
    """Compile kernels into the cache, with no GPU, and report registers, spills and occupancy."""
    from dtypesweep.cli.reporter import Reporter
    from dtypesweep.commands.compile import count_programs, parse_targets, precompile
    from dtypesweep.formats.registry import select_dtypes
    from dtypesweep.formats.storage import Storage
    from dtypesweep.report.compile_view import compile_view

    reporter, targets = Reporter(chosen), parse_targets(chosen["arch"])
    dtypes = select_dtypes(chosen["dtypes"])
    storages = [Storage.of(dtype, scale) for dtype in dtypes for scale in chosen["scales"]]
    count = count_programs(targets, storages)
    report = reporter.run(lambda: precompile(targets, storages, reporter.advance), count)
    reporter.finish(compile_view(report))
