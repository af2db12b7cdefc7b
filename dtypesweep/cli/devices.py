"""The commands for a GPU's owner: `check`, `doctor` and `compile`."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from dtypesweep.cli import files, options

_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command(cls=options.Command)
@options.dtypes("all,extended")
@click.option(
    "--op",
    "ops",
    multiple=True,
    metavar="OP[,OP...]",
    help="decode, encode, embed, linear, block, rmsnorm, conv, scan, rotary, score, graph, vendor.",
)
@click.option(
    "--iterations",
    type=click.IntRange(1, 10**6),
    metavar="N",
    default=2,
    help="Runs of each check, which must agree bit for bit.  [default: 2]",
)
@options.place_or_every_gpu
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
    from dtypesweep.formats.registry import select_dtypes
    from dtypesweep.jobs.check import command, dump, suite
    from dtypesweep.jobs.check.records import CheckRequest
    from dtypesweep.report.check_view import check_line, check_view

    every_gpu = chosen["device"] == options.EVERY_GPU
    # Every GPU needs what the first one does.
    reporter = Reporter(chosen | {"device": 0} if every_gpu else chosen, on_terminal="plain")
    choice = reporter.choice()
    on_row = reporter.on_row(partial(check_line, name_device=every_gpu))
    if chosen["replay"]:
        options.refuse("to --replay", "dtypes", "ops")
        jobs = suite.from_dump(chosen["replay"])
        reporter.protect(dump.files_of(chosen["replay"]))
    else:
        jobs = suite.select(select_dtypes(chosen["dtypes"]), chosen["ops"], choice.kernels)
        if not any(case.dtype for case, _ in jobs):
            options.refuse("to these operators", "dtypes")
    if chosen["dump"]:
        files.try_folder("--dump", chosen["dump"])

    request = CheckRequest(jobs, choice, chosen["iterations"], chosen["dump"])
    job = partial(command.check, request, every_gpu, chosen["fail_on_skip"], on_row)
    report = reporter.run(job, None if every_gpu else len(jobs))
    reporter.finish(check_view(report, name_devices=every_gpu))


@click.command(cls=options.Command)
@options.require_gpu
@options.output
def doctor(**chosen: Any) -> None:
    """Try each backend, and say how to cure what fails."""
    from dtypesweep.cli.reporter import Reporter
    from dtypesweep.jobs.doctor import doctor as examine
    from dtypesweep.report.device_views import doctor_view

    reporter = Reporter(chosen, on_terminal="plain")
    report = reporter.run(examine)
    reporter.finish(doctor_view(report), no_gpu=chosen["require_gpu"] and not report.found_gpu)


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
    """Compile kernels into the cache, with no GPU, and report registers and spills."""
    from dtypesweep.cli.reporter import Reporter
    from dtypesweep.formats.registry import select_dtypes
    from dtypesweep.formats.storage import Storage
    from dtypesweep.jobs.precompile import catalogue, parse_targets, precompile
    from dtypesweep.report.device_views import compile_view

    reporter, targets = Reporter(chosen), parse_targets(chosen["arch"])
    dtypes = select_dtypes(chosen["dtypes"])
    storages = [Storage.of(dtype, scale) for dtype in dtypes for scale in chosen["scales"]]
    count, advance = sum(len(catalogue(target, storages)) for target in targets), reporter.on_row()
    report = reporter.run(lambda: precompile(targets, storages, lambda: advance(None)), count)
    reporter.finish(compile_view(report))
