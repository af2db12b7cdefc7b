"""What `check` is asked to do, and what it reports. Fields are named as in the JSON."""

from dataclasses import dataclass, field
from pathlib import Path

from dtypesweep.backends.base import DeviceFacts
from dtypesweep.backends.select import BackendRequest
from dtypesweep.commands.outcome import Outcome
from dtypesweep.verify.case import Arrays, Case
from dtypesweep.verify.verdict import Status

# A check, and its inputs if they come from a dump.
Job = tuple[Case, Arrays | None]


@dataclass(frozen=True)
class CheckRequest:
    jobs: list[Job]
    backend_request: BackendRequest
    iterations: int = 2
    dump_to: Path | None = None
    # The seconds that a device's own process may go without finishing a check.
    timeout: int = 300


def device_label(backend: str, index: object) -> str:
    """Gives a label such as `rocm:3`, or `cpu`."""
    return backend if index is None else f"{backend}:{index}"


@dataclass(frozen=True)
class Mismatch:
    output: str
    index: tuple[int, ...]
    expected: float
    actual: float

    def __str__(self) -> str:
        place = f"{self.output} {list(self.index)}"
        return f"{place}: expected {self.expected:.9g}, actual {self.actual:.9g}"


@dataclass
class CheckRow:
    name: str
    op: str
    dtype: str | None
    target: str
    status: Status = "pass"
    error: float | None = None
    message: str | None = None
    mismatch: Mismatch | None = None
    device: str = ""
    seconds: float | None = None


@dataclass(frozen=True)
class CheckedDevice:
    label: str
    backend: str
    # None if it could not be opened.
    device: DeviceFacts | None = None
    kernels: str | None = None
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class CheckReport(Outcome):
    results: list[CheckRow] = field(default_factory=list)
    devices: list[CheckedDevice] = field(default_factory=list)
    gpus_left_out: int = 0
    # Why the run fails though no row does, which only `--fail-on-skip` can bring about.
    failure: str | None = None

    @property
    def ok(self) -> bool:
        return super().ok and not self.failure
