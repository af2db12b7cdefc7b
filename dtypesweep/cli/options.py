"""Options that several commands share."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from dtypesweep.backends.vendors import BACKENDS, COMPILED, KERNEL_SETS
from dtypesweep.errors import InputError, warn
from dtypesweep.runtimes import ACTIVATIONS

Decorator = Callable[[Any], Any]
FILE = click.Path(dir_okay=False, path_type=Path)


class Command(click.Command):
    """Warns of an option that is given twice, where click keeps the last without a word."""

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        _, _, given = self.make_parser(context).parse_args(list(words))
        for option, count in Counter(given).items():
            takes_one = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            if count > 1 and takes_one:
                warn(f"{option.opts[0]} is given {count} times, and only the last counts")
        return super().parse_args(context, words)


def _all_of(*options: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def percent(text: str) -> float:
    return float(text.removesuffix("%"))


def given(*names: str) -> list[str]:
    """Lists the flags of those parameters that the user set."""
    context = click.get_current_context()
    named = [parameter for parameter in context.command.params if parameter.name in names]
    source = context.get_parameter_source
    return [p.opts[0] for p in named if source(str(p.name)) is not ParameterSource.DEFAULT]


def refuse(circumstance: str, *names: str) -> None:
    if flags := given(*names):
        raise InputError(f"{flags[0]} cannot apply {circumstance}")


def _overrides(
    _: click.Context, __: click.Parameter, entries: tuple[str, ...]
) -> list[tuple[str, str]]:
    pairs = [entry.rpartition("=") for entry in entries]
    for entry, (pattern, _equals, _dtype) in zip(entries, pairs, strict=True):
        if not pattern.strip():
            raise InputError(f"--set takes GLOB=DTYPE, such as '*.dt_proj=float32', not {entry!r}")
    return [(pattern.strip(), dtype) for pattern, _, dtype in pairs]


def dtypes(
    default: str = "all", what: str = "Dtypes, `all` (the 34), `extended`, `gguf` or `iq`."
) -> Decorator:
    shown: dict[str, Any] = {"metavar": "NAME[,NAME...]"}
    shown["help"] = f"{what} Repeatable.  [default: {default}]"
    return click.option("--dtype", "-dtype", "dtypes", multiple=True, default=[default], **shown)


PLACE = "backend", "device", "kernels", "require_gpu"
EVERY_GPU = "all"
require_gpu = click.option(
    "--require-gpu", is_flag=True, help="With no GPU, exit 3 rather than SKIP."
)


def _device_or_all(text: str) -> int | str:
    if text.lower() == EVERY_GPU:
        return EVERY_GPU
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither a GPU's number nor `all`") from None


def _place(device_type: Callable[[str], object], metavar: str) -> Decorator:
    return _all_of(
        click.option(
            "--backend",
            type=choice("auto", *BACKENDS),
            default="auto",
            help="auto takes the first that is available.",
        ),
        click.option(
            "--device", type=device_type, metavar=metavar, help="[default: the first discrete GPU]"
        ),
        click.option(
            "--kernels",
            type=choice(*KERNEL_SETS, COMPILED),
            help="Plain, a GPU's matrix cores, or compiled for this CPU.  [default: the fastest]",
        ),
        require_gpu,
    )


place = _place(int, "N")
place_or_every_gpu = _place(_device_or_all, "N|all")

_USUAL_WINDOW = "128; smoke: 3"
INPUT = "seq_len", "batch", "text", "tokenizer", "max_tokens", "calibration"


def source(model: str | None, window: str = _USUAL_WINDOW) -> Decorator:
    """Gives the options that name a model and its input."""
    default: dict[str, Any] = {"default": model} if model else {"required": True}
    return _all_of(
        click.option(
            "--model",
            metavar="MODEL",
            show_default=True,
            help="smoke, a preset such as mamba-130m (random weights), a path or a hub id.",
            **default,
        ),
        click.option("--revision", metavar="REV", help="Of a hub id."),
        click.option("--text", metavar="FILE", help="Text to score; - is standard input."),
        click.option("--tokenizer", metavar="PATH|HUB_ID", help="[default: the model's]"),
        click.option("--max-tokens", type=int, metavar="N", help="Score only the first N tokens."),
        click.option("--seq-len", type=int, metavar="N", help=f"Window.  [default: {window}]"),
        click.option("--batch", type=int, metavar="N", help="Windows in one forward pass."),
        click.option("--seed", type=int, metavar="N", help="Draws weights and inputs."),
    )


def fitting(default: str) -> Decorator:
    return _all_of(
        click.option(
            "--fit",
            type=choice("absmax", "mse", "gptq"),
            default=default,
            help="mse searches for the scales with the least squared error. gptq also compensates "
            f"each error of rounding.  [default: {default}]",
        ),
        click.option(
            "--calibration",
            metavar="FILE",
            help="Text to calibrate on.  [default: text that the model writes, from --seed]",
        ),
    )


def request(model: str | None, window: str = _USUAL_WINDOW) -> Decorator:
    meaning = "What shares a scale.  [default: group:128; smoke: tensor]"
    scale = click.option("--scale", metavar="tensor|channel|group:N", help=meaning)
    return _all_of(source(model, window), scale, fitting("absmax"))


overrides = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="GLOB=DTYPE",
    callback=_overrides,
    help="Hold matching matrices in another dtype. Repeatable; the last match wins.",
)


def activations(default: str) -> Decorator:
    meaning = (
        "llama.cpp rounds each linear's inputs as it does on a CPU. fp8e4m3 and int8 round those "
        f"of the linears in that dtype, as servers do for W8A8.  [default: {default}]"
    )
    return click.option("--activations", type=choice(*ACTIVATIONS), help=meaning)


verify = click.option(
    "--verify",
    type=choice("sample", "full", "off"),
    default="sample",
    help="How much to compare with the float64 reference.  [default: sample]",
)
output = _all_of(
    click.option(
        "--format",
        "style",
        type=choice("table", "plain", "json", "csv", "markdown"),
        help="[default: table on a terminal, plain in a pipe]",
    ),
    click.option("--output", type=FILE, help="Write there; the extension picks the format."),
)
plot = click.option("--plot", type=FILE, metavar="FILE.png|svg", help="Draw the results.")
junit = click.option("--junit", type=FILE, help="Also write JUnit XML.")
