"""How `list` looks."""

from dtypesweep.commands.list_dtypes import Listed, Listing
from dtypesweep.formats.registry import set_of
from dtypesweep.report.columns import figure, label
from dtypesweep.report.sweep_view import split_tables
from dtypesweep.report.view import Column, View


def list_view(listing: Listing) -> View:
    columns: list[Column[Listed]] = [
        label("dtype", "dtype"),
        figure("bits", "bits", "d"),
        label("code", "code"),
        label("scaling", "scaling"),
        Column("aliases", lambda row: " ".join(row.aliases), numeric=False),
    ]
    lines = [
        f"{row.dtype:<12} bits={row.bits} set={set_of(row.dtype) or 'none'} "
        f"aliases={','.join(row.aliases)} ({row.code}; scaling: {row.scaling})"
        for row in listing.results
    ]
    tables = split_tables(columns, listing.results)
    return View("list", listing, Listed, tables, lines, "The 34 storage dtypes")
