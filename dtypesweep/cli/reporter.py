"""One command's output: SKIP lines, progress, rows as they finish, the report and the exit code."""

import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import click

from dtypesweep.backends.select import BackendRequest, Skip
from dtypesweep.cli import files, streams
from dtypesweep.cli.options import PLACE
from dtypesweep.commands.outcome import Interrupted, Outcome
from dtypesweep.errors import DtypesweepError, InputError, NoGpu, warn
from dtypesweep.files import same_file
from dtypesweep.report import render
from dtypesweep.report.junit import junit
from dtypesweep.report.notes import view_without_rows
from dtypesweep.report.view import View

if TYPE_CHECKING:
    from rich.progress import Progress

Record = TypeVar("Record")
Result = TypeVar("Result", bound=Outcome)

_EXTENSIONS = {".json": "json", ".csv": "csv", ".md": "markdown", ".markdown": "markdown"}
_EXTENSIONS |= {".txt": "plain", ".log": "plain", "": "plain"}
_INTERRUPTED = 130
# One step of a large model can take longer than the half minute that rich looks back by default.
_PACE_SECONDS = 3600
_WRITTEN = "output", "plot", "junit", "save"
_READ = "text", "calibration", "tokenizer", "model", "a", "b"


class Reporter:
    """`on_terminal` is the format for a terminal when none is asked for."""

    def __init__(self, options: dict[str, Any], on_terminal: str = "table") -> None:
        self._options = options
        self._output: Path | None = options.get("output")
        self._plot: Path | None = options.get("plot")
        self._style: str = options.get("style") or self._default_style(on_terminal)
        self._lines_shown = 0
        self._skip_line = self._stage = ""
        self._bar: Progress | None = None
        self._advance: Callable[[], None] = lambda: None
        if self._plot and self._plot.suffix.lower() not in (".png", ".svg"):
            raise InputError(f"--plot {self._plot}: the name must end in .png or .svg")
        if self._plot and not importlib.util.find_spec("matplotlib"):
            raise InputError("--plot needs matplotlib: install the `plot` extra")
        if self._output is None and streams.output_is_closed():
            raise InputError("standard output is closed: name a file with --output")
        self._check_files()

    def _check_files(self) -> None:
        written = {f"--{key}": self._options[key] for key in _WRITTEN if self._options.get(key)}
        for option, path in written.items():
            files.try_file(option, path)
        self._written = {k: path for k, path in written.items() if not files.is_stream(path)}
        for (first, path), (second, other) in combinations(self._written.items(), 2):
            if same_file(path, other):
                raise InputError(f"{second} would overwrite {path}, which is also {first}")
        named = (self._options.get(key) for key in _READ)
        self.protect(0 if name == "-" else Path(name) for name in named if name)
        named_style = self._output and _EXTENSIONS.get(self._output.suffix.lower(), "plain")
        if named_style not in (None, "plain", self._style):
            warn(f"{self._output} gets {self._style}, as --format says, and not {named_style}")

    def protect(self, inputs: Iterable[Path | int]) -> None:
        """Refuses to write over what the run reads, given as paths or descriptors."""
        for read in inputs:
            for option, path in self._written.items():
                if same_file(path, read):
                    raise InputError(f"{option} would overwrite {path}, which this run reads")

    def _default_style(self, on_terminal: str) -> str:
        if self._output is None:
            return on_terminal if sys.stdout.isatty() else "plain"
        if (extension := self._output.suffix.lower()) not in _EXTENSIONS:
            raise InputError(f"--output: {extension} names no format; add --format")
        return _EXTENSIONS[extension]

    @property
    def _for_machines(self) -> bool:
        return self._style in ("json", "csv")

    def backend_request(self) -> BackendRequest:
        place = {name: self._options[name] for name in PLACE}
        return BackendRequest(**place, on_skip=self._on_skip)

    def _on_skip(self, skip: Skip) -> None:
        # With `auto` only ROCm's absence is news, as it is the product's own backend.
        if skip.backend in ("rocm", self._options["backend"]) and not self._options["require_gpu"]:
            self._skip_line = render.printable(str(skip))
            self._say(self._skip_line, to_stderr=self._for_machines)

    def _say(self, line: str, to_stderr: bool = False) -> None:
        """Prints a line, with the progress bar out of the way."""
        if self._bar:
            self._bar.stop()
        (streams.write_error if to_stderr else streams.write_output)(f"{line}\n")
        if self._bar:
            self._bar.start()

    def on_row(self, line: Callable[[Record], str] | None = None) -> Callable[[Record], None]:
        """Plain lines are printed as their rows finish."""

        def finished(row: Record) -> None:
            if line and self._style == "plain" and self._output is None:
                self._say(render.printable(line(row)))
                self._lines_shown += 1
            self._advance()

        return finished

    def on_stage(self, stage: str, done: int, total: int) -> None:
        """Shows long work on the progress bar, or with no terminal, as a line for each stage."""
        if self._bar:
            # Each stage has its own pace, from which its time remaining is worked out.
            task = self._bar.tasks[0]
            if stage != self._stage or done < task.completed:
                self._bar.reset(task.id, completed=done, total=total)
            self._bar.update(task.id, description=stage, completed=done, total=total)
        elif stage != self._stage:
            streams.write_error(f"{stage}…\n")
        self._stage = stage

    def expect_rows(self, total: int) -> None:
        """Corrects the progress bar's total."""
        if self._bar:
            self._bar.update(self._bar.tasks[0].id, total=total)

    def advance(self) -> None:
        """Moves the progress bar on by one."""
        self._advance()

    @contextmanager
    def _progress(self, total: int | None) -> Iterator[None]:
        if total == 0 or not sys.stderr.isatty():
            yield
            return
        from rich import progress
        from rich.console import Console

        stage = progress.TextColumn("{task.description}")
        counts = (
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
        )
        columns = stage, progress.BarColumn(), *counts
        console = Console(stderr=True)
        with progress.Progress(
            *columns, console=console, transient=True, speed_estimate_period=_PACE_SECONDS
        ) as bar:
            task = bar.add_task("", total=total)
            self._bar, self._advance = bar, lambda: bar.advance(task)
            try:
                yield
            finally:
                self._bar = None

    def run(self, job: Callable[[], Result], rows: int | None = 0) -> Result:
        """Call once the inputs are known to be good. After Ctrl-C, returns what had finished.

        `rows` is how many to expect, or None if that is not known yet.
        """
        # A GPU fault can kill the process, and an earlier run's report must not then stand.
        self._leave_unfinished("the process ended before the run did")
        try:
            with self._progress(rows):
                return job()
        except Interrupted as interrupt:
            return cast(Result, interrupt.report)
        except DtypesweepError as error:
            self._leave_unfinished(str(error))
            raise

    def _leave_unfinished(self, cause: str) -> None:
        context = click.get_current_context()
        command = str(context.command.name) if context.parent else "sweep"
        view = view_without_rows(command, Outcome(error=cause))
        if path := self._written.get("--output"):
            files.write("--output", path, self._text(view).encode())
        if path := self._written.get("--junit"):
            files.write("--junit", path, junit(view).encode())

    def _text(self, view: View) -> str:
        if self._style == "table":
            return render.as_table(view, styled=self._output is None and sys.stdout.isatty())
        if self._style == "plain":
            return render.as_plain(view, self._lines_shown)
        formats = {"json": render.as_json, "csv": render.as_csv, "markdown": render.as_markdown}
        return formats[self._style](view)

    def _write_report(self, view: View) -> None:
        text = self._text(view)
        if self._output is None:
            needs_gap = self._style == "markdown" and bool(self._skip_line and text)
            streams.write_output("\n" * needs_gap + text)
            return
        if self._skip_line and not self._for_machines:
            text = self._skip_line + "\n" * (1 + (self._style == "markdown")) + text
        try:
            files.write("--output", self._output, text.encode())
        except InputError:
            streams.write_output(text)  # so that the results are not lost
            raise

    def _write_plot(self, path: Path, outcome: Outcome) -> None:
        from dtypesweep.report.plots import picture

        if content := picture(outcome, path.suffix[1:].lower()):
            files.write("--plot", path, content)
        else:
            warn(f"nothing to plot, so {path} was not written")

    def finish(self, view: View, ok: bool = True, no_gpu: bool = False) -> NoReturn:
        outcome = view.outcome
        if path := self._options.get("junit"):
            files.write("--junit", path, junit(view).encode())
        self._write_report(view)
        if self._plot:
            self._write_plot(self._plot, outcome)
        # Neither a file nor CSV shows a person how the run ended.
        if self._output or self._style == "csv" or (self._for_machines and outcome.error):
            for line in view.closing:
                self._say(render.printable(line), to_stderr=True)
        if not outcome.complete and not outcome.error:
            sys.exit(_INTERRUPTED)
        if no_gpu:
            raise NoGpu("a GPU is required, and none is available")
        sys.exit(0 if ok and outcome.ok else 1)
