"""Standard output and error, which may be closed, full, or short of characters."""

import os
import sys
from contextlib import suppress

from dtypesweep.errors import DtypesweepError

_PIPE_CLOSED = 141


def prepare() -> None:
    """Puts the null device behind any closed stream, or the next file to be opened would be it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in "stdout", "stderr":
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "w", errors="replace"))  # noqa: SIM115
        elif hasattr(stream, "reconfigure"):
            # A console that lacks a character must not cost the results.
            stream.reconfigure(errors="replace")


def output_is_closed() -> bool:
    return sys.__stdout__ is None


def _discard(descriptor: int) -> None:
    """Without this, Python would complain again as it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def write_output(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        _discard(sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(_PIPE_CLOSED)
        raise DtypesweepError(f"cannot write to standard output: {error.strerror}") from error


def write_error(text: str) -> None:
    """A message that cannot be delivered must not cost the results."""
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except OSError:
        with suppress(OSError):
            _discard(sys.stderr.fileno())
