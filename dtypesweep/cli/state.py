"""The options of `state`."""

from functools import partial
from typing import Any

import click

from dtypesweep.cli import options
from dtypesweep.errors import InputError

_ROUNDINGS = "nearest", "stochastic"
_WINDOW = 1024


def _roundings(_: click.Context, __: click.Parameter, entries: tuple[str, ...]) -> list[str]:
    names = [name.strip().lower() for entry in entries for name in entry.split(",")]
    if unknown := [name for name in names if name not in _ROUNDINGS]:
        raise InputError(f"--rounding is nearest or stochastic, not {unknown[0]!r}")
    return [*dict.fromkeys(names or _ROUNDINGS)]


@click.command(cls=options.Command)
@options.dtypes("float16,bfloat16,fp8e4m3,fp8e5m2,int16,int8,int4", "Dtypes of the state.")
@click.option(
    "--rounding",
    "roundings",
    multiple=True,
    callback=_roundings,
    metavar="nearest|stochastic",
    help="Repeatable.  [default: both]",
)
@click.option("--weights", metavar="DTYPE", help="Round the weights too.  [default: float32]")
@options.request(None, window=str(_WINDOW))
@options.overrides
@options.place
@options.verify
@options.output
@options.plot
def state(**chosen: Any) -> None:
    """Keep the recurrent state in each dtype, and measure the loss."""
    from dtypesweep.cli.reporter import Reporter
    from dtypesweep.commands.state import measure_state, require_state, state_formats
    from dtypesweep.formats.registry import find_dtype, select_dtypes
    from dtypesweep.measure.request import WorkloadRequest
    from dtypesweep.measure.workloads import load_workload
    from dtypesweep.report.state_view import state_line, state_view

    reporter, roundings = Reporter(chosen), chosen["roundings"]
    if chosen["weights"] is None:
        options.refuse("without --weights", "scale", "fit", "calibration", "overrides")
    weights = find_dtype("float32" if chosen["weights"] is None else chosen["weights"])
    formats = state_formats(select_dtypes(chosen["dtypes"]), roundings, chosen["seed"] or 0)
    backend_request = reporter.backend_request()
    chosen["seq_len"] = _WINDOW if chosen["seq_len"] is None else chosen["seq_len"]
    workload = load_workload(WorkloadRequest.of(chosen | {"stochastic": "stochastic" in roundings}))
    require_state(workload)
    reporter.protect(workload.files)
    on_row = reporter.on_row(state_line)
    verify = chosen["verify"]
    job = partial(measure_state, workload, formats, weights, verify, backend_request, on_row)
    reporter.finish(state_view(reporter.run(job, len(formats))))
