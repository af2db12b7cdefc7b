"""The options of `quantize`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from dtypesweep.cli import options
from dtypesweep.errors import InputError
from dtypesweep.runtimes import LLAMA_CPP, RUNTIMES, find_runtime


def _keep_reports_out(chosen: dict[str, Any], is_ladder: bool) -> None:
    """In a checkpoint's folder, a report could take the name of one of its files."""
    folder = chosen["save"].resolve()
    for name in filter(chosen.get, ("output", "plot")):
        path = chosen[name].resolve()
        if path.is_relative_to(folder) and not (is_ladder and path.parent == folder):
            raise InputError(f"--{name} {chosen[name]} lies within --save: name a place outside it")


@click.command(cls=options.Command)
@click.option(
    "--save",
    type=click.Path(path_type=Path),
    required=True,
    metavar="PATH",
    help="The file to write, or for vllm or a list of budgets, the folder.",
)
@click.option(
    "--runtime",
    type=options.choice(*RUNTIMES),
    default=LLAMA_CPP,
    help="vllm writes compressed-tensors, which SGLang and transformers load too.  "
    "[default: llama.cpp]",
)
@click.option(
    "--max-size",
    metavar="SIZES",
    help="The lowest KL in, say, 1.5GB or 4.5bpw, or in each of a list.",
)
@click.option(
    "--max-kl", metavar="KLS", help="The smallest file within this KL, or within each of a list."
)
@click.option(
    "--dtype", "-dtype", metavar="NAME", help="One dtype, such as q4_k, or for vllm, int4."
)
@click.option(
    "--scale", metavar="group:N", help="For vllm's integers: 128, 64 or 32 inputs to a scale."
)
@click.option(
    "--no-mtp", is_flag=True, help="Leave out a draft (MTP) layer, which older builds do not load."
)
@click.option(
    "--no-rescale", is_flag=True, help="Move no outliers between tensors, so LoRA adapters fit."
)
@options.overrides
@options.activations("the runtime's")
@options.source(None)
@options.fitting("gptq")
@click.option(
    "--calibration-tokens",
    type=int,
    metavar="N",
    help="How much text to calibrate on.  [default: by the model's size]",
)
@options.place
@options.verify
@options.output
@options.plot
def quantize(**chosen: Any) -> None:
    """Write files for llama.cpp or vLLM, each within a budget, and measure them."""
    from dtypesweep.cli.reporter import Reporter
    from dtypesweep.commands.quantize import command
    from dtypesweep.commands.quantize.goal import Goal
    from dtypesweep.commands.quantize.job import Saving, prepare
    from dtypesweep.measure.request import Calibrating, WorkloadRequest
    from dtypesweep.report.ladder_page import write_ladder_page
    from dtypesweep.report.quantize_view import quantize_view

    goal = Goal.of(chosen["max_size"], chosen["max_kl"], chosen["dtype"])
    saving = Saving(
        save=chosen["save"],
        runtime=chosen["runtime"],
        activations=chosen["activations"],
        mtp=not chosen["no_mtp"],
        rescale=not chosen["no_rescale"],
    )
    # The reporter tries the files that will be written, and a folder's have no names yet.
    if saves_folder := find_runtime(saving.runtime).saves_folder:
        _keep_reports_out(chosen, goal.is_ladder)
    reporter = Reporter(chosen | {"save": None} if goal.is_ladder or saves_folder else chosen)
    backend_request = reporter.backend_request()
    text, tokens = chosen["calibration"], chosen["calibration_tokens"]
    calibrating = Calibrating.to_quantize(chosen["fit"], text, tokens)
    request = WorkloadRequest.of(chosen, calibrating)
    job = prepare(request, goal, saving)
    reporter.protect(job.files)
    work = partial(command.quantize, job, backend_request, chosen["verify"], reporter.on_stage)
    write_ladder_page(job, report := reporter.run(work, None))
    reporter.finish(quantize_view(report))
