"""What every command's report has. Fields are named as in the JSON."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from dtypesweep.backends.base import Backend, DeviceFacts
from dtypesweep.backends.select import BackendRequest, Skip, open_backend
from dtypesweep.errors import BackendError, CheckpointChanged, collecting_warnings, warn
from dtypesweep.measure.settings import Settings
from dtypesweep.verify.self_test import with_proven_kernels
from dtypesweep.version import __version__

SCHEMA = 1
# What can go wrong with one row and leave the next a chance.
ROW_ERRORS = (BackendError, MemoryError)


def describe_error(error: BaseException) -> str:
    """Once a device has faulted, cleaning up fails too. The first failure is the one to name."""
    while isinstance(error.__context__, BackendError) and not error.__suppress_context__:
        error = error.__context__
    return f"out of host memory: {error}" if isinstance(error, MemoryError) else str(error)


def _versions() -> dict[str, str]:
    return {"dtypesweep": __version__, "python": platform.python_version(), "numpy": np.__version__}


class Judged(Protocol):
    """A row of any report."""

    @property
    def status(self) -> str: ...

    @property
    def message(self) -> str | None: ...


@dataclass(kw_only=True)
class Outcome:
    complete: bool = False
    backend: str | None = None
    device: DeviceFacts | None = None
    kernels: str | None = None
    versions: dict[str, str] = field(default_factory=_versions)
    source: str | None = None
    settings: Settings = field(default_factory=Settings)
    skipped: list[Skip] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # A failure that belongs to no row, such as one while closing the device.
    error: str | None = None
    results: Sequence[Judged] = field(default_factory=list)

    def warn(self, message: str) -> None:
        with collecting_warnings(self.warnings):
            warn(message)

    @property
    def ok(self) -> bool:
        """Says whether nothing failed or met an error."""
        return not self.error and all(row.status not in ("fail", "error") for row in self.results)


class Interrupted(KeyboardInterrupt):
    """Raised for Ctrl-C, with what had finished."""

    def __init__(self, report: Outcome) -> None:
        self.report = report


@contextmanager
def running(
    outcome: Outcome, backend_request: BackendRequest, work: float | None
) -> Iterator[Backend | None]:
    """Opens a backend, and notes on `outcome` where the job ran and how it ended.

    Its kernels suit `work` multiply-adds, and have proved themselves. None leaves the choice.
    """
    try:
        backend, outcome.skipped = open_backend(backend_request)
        if backend is None:
            yield None
        else:
            identity = backend.identity
            outcome.backend, outcome.device = identity.backend, identity.device
            outcome.warnings += identity.warnings
            outcome.versions |= identity.versions
            with collecting_warnings(outcome.warnings):
                suited = backend if work is None else backend.suited_to(work)
            try:
                with collecting_warnings(outcome.warnings), backend:
                    chosen = suited if work is None else with_proven_kernels(suited)
                    outcome.kernels = chosen.kernels
                    yield chosen
            except (BackendError, CheckpointChanged) as error:
                outcome.error = describe_error(error)
    except KeyboardInterrupt as interrupt:
        raise Interrupted(outcome) from interrupt
    outcome.complete = outcome.error is None
