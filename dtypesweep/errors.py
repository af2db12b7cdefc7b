"""The errors and warnings that callers can tell apart."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class DtypesweepError(Exception):
    """Base of every error that the package raises on purpose."""


class InputError(DtypesweepError, ValueError):
    """A bad argument or a bad file. The message names the cause."""


class CheckpointChanged(InputError):
    """A file of weights was written to after it was first read."""


class BackendError(DtypesweepError):
    """A runtime that is present failed to compile, launch, allocate or copy."""


class BackendUnavailable(DtypesweepError):
    """A backend's bindings, library or device is absent."""

    def __init__(self, reason: str, cure: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.cure = cure


class NoGpu(BackendUnavailable):
    """A GPU was required, and none is available."""


class DtypesweepWarning(UserWarning):
    """Something changed the result without stopping it, such as a saturated weight."""


_COLLECTED: ContextVar[list[str] | None] = ContextVar("_COLLECTED", default=None)


@contextmanager
def collecting_warnings(messages: list[str]) -> Iterator[None]:
    """Adds each new warning to `messages` too, so that a report holds all that its run gave."""
    outside = _COLLECTED.set(messages)
    try:
        yield
    finally:
        _COLLECTED.reset(outside)


def warn(message: str) -> None:
    if (messages := _COLLECTED.get()) is not None:
        if message in messages:
            return
        messages.append(message)
    warnings.warn(message, DtypesweepWarning, stacklevel=2)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Gives a clause that names the nearest choice, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" (did you mean {nearest[0]}?)" if nearest else ""
