"""What every job's outcome has, and the sweep's own records. Fields are named as in the JSON."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dtypesweep.backends.base import AnyBackend
from dtypesweep.backends.select import Choice, Skip, open_backend
from dtypesweep.errors import BackendError, CheckpointChanged, warn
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


@dataclass(kw_only=True)
class Outcome:
    complete: bool = False
    backend: str | None = None
    device: dict[str, Any] | None = None
    kernels: str | None = None
    versions: dict[str, str] = field(default_factory=_versions)
    source: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    skipped: list[Skip] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # A failure that belongs to no row, such as one while closing the device.
    error: str | None = None
    results: list[Any] = field(default_factory=list)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        warn(message)

    @property
    def ok(self) -> bool:
        """Whether nothing failed or met an error."""
        return not self.error and all(row.status not in ("fail", "error") for row in self.results)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with what had finished."""

    def __init__(self, report: Outcome) -> None:
        self.report = report


@contextmanager
def running(outcome: Outcome, choice: Choice) -> Iterator[AnyBackend | None]:
    """Opens a backend, and notes on `outcome` where the job ran and how it ended."""
    try:
        backend, outcome.skipped = open_backend(choice)
        if backend is None:
            yield None
        else:
            identity = backend.identity
            outcome.backend, outcome.device = identity.backend, identity.device
            outcome.kernels = backend.kernels
            outcome.warnings += identity.warnings
            outcome.versions |= identity.versions
            try:
                with backend:
                    yield backend
            except (BackendError, CheckpointChanged) as error:
                outcome.error = describe_error(error)
    except KeyboardInterrupt as interrupt:
        raise Interrupted(outcome) from interrupt
    outcome.complete = outcome.error is None


@dataclass(frozen=True)
class Coverage:
    """How much of a forward pass was compared with the reference."""

    layers: int
    of_layers: int
    tokens: int
    of_tokens: int
    # The most rows of a matrix, or None for all.
    matrix_rows: int | None = None
    # Layers that were also compared as a whole, which checks their wiring.
    whole_layers: int = 1


@dataclass(kw_only=True)
class Row:
    dtype: str
    status: str = "unverified"
    message: str | None = None
    bits: int
    extended: bool
    scale: str | None
    shape: tuple[int, int, int] | None = None
    checksum: float | None = None
    weight_bytes: int
    bits_per_weight: float
    model_bytes: int
    weights_digest: str | None = None
    output_norm: float | None = None
    probes: tuple[float, ...] | None = None
    format_error: float | None = None
    kernel_error: float | None = None
    verified: Coverage | None = None
    perplexity: float | None = None
    perplexity_stderr: float | None = None
    kl: float | None = None
    kl_stderr: float | None = None
    top1: float | None = None
    pareto: bool | None = None
    kl_p99: float | None = None
    kl_max: float | None = None
    kl_interval: tuple[float, float] | None = None
    perplexity_interval: tuple[float, float] | None = None
    ppl_increase_interval: tuple[float, float] | None = None


@dataclass(kw_only=True)
class Report(Outcome):
    """A sweep's outcome."""

    results: list[Row] = field(default_factory=list)
    master_perplexity: float | None = None
    master_is_chance: bool = False
    budget: dict[str, float] = field(default_factory=dict)
    recommended: str | None = None
    # The command line that stores the model as the recommended row did.
    recommended_options: list[str] | None = None
