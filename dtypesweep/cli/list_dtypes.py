"""The options of `list`."""

from typing import Any

import click

from dtypesweep.cli import options


@click.command("list", cls=options.Command)
@options.output
def list_dtypes(**chosen: Any) -> None:
    """List the dtypes and their aliases."""
    from dtypesweep.cli.reporter import Reporter
    from dtypesweep.commands.list_dtypes import list_dtypes as listing
    from dtypesweep.report.list_view import list_view

    Reporter(chosen).finish(list_view(listing()))
