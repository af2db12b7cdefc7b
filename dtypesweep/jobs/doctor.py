"""`doctor`: what each backend finds on this machine, and what to do about what it doesn't."""

import os
from dataclasses import dataclass, field
from typing import Any

from dtypesweep.backends.gpu.backend import describe
from dtypesweep.backends.gpu.cache import cache_folder
from dtypesweep.backends.gpu.driver import driver_class
from dtypesweep.backends.select import BACKENDS, open_named
from dtypesweep.errors import BackendUnavailable
from dtypesweep.jobs.evaluate import smoke_verdict
from dtypesweep.jobs.records import ROW_ERRORS, Outcome, describe_error
from dtypesweep.jobs.workload import Request
from dtypesweep.models import blocks
from dtypesweep.models.weights import MountedWeights

# The first whose words are in an error's message.
_CURES = {
    "does not know that target": "install a ROCm release that supports this GPU",
    "libhiprtc": "install hipRTC beside the HIP runtime",
    "too old for nvrtc": "use a GPU from Turing on",
    "driver 580": "install NVIDIA's driver 580 or later",
    "nvrtc": "install the `cuda` extra",
    "memory": "close other programs that use this device",
    "": "check that the driver and the runtime are of one release; `check --dump` helps a report",
}
_WRONG_RESULT_CURE = "run `dtypesweep check --dump DIR`, and send that folder with a bug report"


@dataclass(kw_only=True)
class Diagnosis:
    backend: str
    status: str = "pass"
    library: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    device: dict[str, Any] | None = None
    kernel_error: float | None = None
    message: str | None = None
    cure: str | None = None


@dataclass(kw_only=True)
class DoctorReport(Outcome):
    results: list[Diagnosis] = field(default_factory=list)
    cache: str

    @property
    def found_gpu(self) -> bool:
        return any(row.backend != "cpu" and row.status != "skip" for row in self.results)


def _failed(row: Diagnosis, error: BaseException) -> Diagnosis:
    row.status, row.message = "error", describe_error(error)
    row.cure = next(cure for words, cure in _CURES.items() if words in row.message.lower())
    return row


def _exercise(row: Diagnosis, device: int | None) -> Diagnosis:
    """The smoke block in int4: compile, encode, launch and copy, against the reference."""
    workload = Request().load()
    model = workload.recipe.model("int4")
    try:
        with open_named(row.backend, device) as backend:
            row.device, row.versions = backend.identity.device, backend.identity.versions
            output = blocks.smoke(MountedWeights(backend, model), workload.inputs)
    except ROW_ERRORS as error:
        return _failed(row, error)
    verdict = smoke_verdict(model, workload.inputs, output)
    row.status, row.kernel_error, row.message = verdict.status, verdict.error, verdict.failure
    row.cure = verdict.failure and _WRONG_RESULT_CURE
    return row


def _examine(name: str, report: DoctorReport) -> list[Diagnosis]:
    if name == "cpu":
        return [_exercise(Diagnosis(backend=name, library="NumPy"), None)]
    driver, row = driver_class(name)(), Diagnosis(backend=name)
    report.warnings += driver.warnings()
    try:
        devices = [*map(driver.device, range(driver.device_count()))]
    except BackendUnavailable as absence:
        row.status, row.message, row.cure = "skip", absence.reason, absence.cure
        row.library = driver.library()
        return [row]
    except ROW_ERRORS as error:
        row.library = driver.library()
        return [_failed(row, error)]
    return [
        _exercise(Diagnosis(backend=name, library=driver.library(), device=describe(d)), d.index)
        for d in devices
    ]


def doctor() -> DoctorReport:
    folder = cache_folder()
    report = DoctorReport(cache=str(folder))
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (os.path.isdir(existing) and os.access(existing, os.W_OK)):
        report.warnings.append(f"{folder} cannot be written: set DTYPESWEEP_CACHE to a folder")
    for name in BACKENDS:
        report.results += _examine(name, report)
    report.complete = True
    return report
