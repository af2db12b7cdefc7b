"""The options of `quantize`."""

from functools import partial
from typing import Any

import click

from dtypesweep.cli import options


@click.command(cls=options.Command)
@click.option(
    "--save", type=options.FILE, required=True, metavar="FILE.gguf", help="The file to write."
)
@click.option("--max-size", metavar="SIZE", help="The lowest KL in a file of, say, 1.5GB.")
@click.option("--max-kl", type=float, metavar="X", help="The smallest file within this KL.")
@click.option("--dtype", "-dtype", metavar="NAME", help="One dtype, such as q4_k or float16.")
@options.overrides
@options.activations("llama.cpp")
@options.source(None)
@options.fitting("gptq")
@options.place
@options.verify
@options.output
@options.plot
def quantize(**chosen: Any) -> None:
    """Write a GGUF file for llama.cpp, within a budget, and measure it."""
    from dtypesweep.cli.reporter import Reporter
    from dtypesweep.commands.quantize import command
    from dtypesweep.commands.quantize.job import prepare
    from dtypesweep.commands.quantize.records import Goal
    from dtypesweep.commands.sweep.budget import parse_size
    from dtypesweep.measure.request import Calibrating, WorkloadRequest
    from dtypesweep.report.quantize_view import quantize_view

    reporter = Reporter(chosen)
    max_size = None if chosen["max_size"] is None else parse_size(chosen["max_size"])
    goal = Goal(max_size, chosen["max_kl"], chosen["dtype"])
    backend_request = reporter.backend_request()
    request = WorkloadRequest.of(chosen, Calibrating(text=chosen["calibration"]))
    job = prepare(request, goal, chosen["save"], chosen["activations"])
    reporter.protect(job.workload.files)
    work = partial(command.quantize, job, backend_request, chosen["verify"], reporter.on_stage)
    reporter.finish(quantize_view(reporter.run(work, None)))
