"""`doctor`: what each backend finds on this machine, and what to do about what it doesn't."""

import os
from dataclasses import dataclass, field, replace

from dtypesweep.backends.base import DeviceFacts
from dtypesweep.backends.cache import cache_folder
from dtypesweep.backends.select import open_named
from dtypesweep.backends.survey import VendorSurvey
from dtypesweep.backends.vendors import BACKENDS, is_gpu
from dtypesweep.commands.outcome import ROW_ERRORS, Outcome, describe_error
from dtypesweep.errors import BackendUnavailable, collecting_warnings
from dtypesweep.measure.request import WorkloadRequest
from dtypesweep.measure.smoke import SmokeWorkload, smoke_verdict
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.verify.self_test import with_proven_kernels
from dtypesweep.verify.verdict import Status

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
    status: Status = "pass"
    library: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    device: DeviceFacts | None = None
    kernel_error: float | None = None
    message: str | None = None
    cure: str | None = None


@dataclass(kw_only=True)
class DoctorReport(Outcome):
    results: list[Diagnosis] = field(default_factory=list)
    cache: str

    @property
    def found_gpu(self) -> bool:
        return any(is_gpu(row.backend) and row.status != "skip" for row in self.results)


def _failed(row: Diagnosis, error: BaseException) -> Diagnosis:
    row.status, row.message = "error", describe_error(error)
    row.cure = next(cure for words, cure in _CURES.items() if words in row.message.lower())
    return row


def _exercise(row: Diagnosis, device: int | None) -> Diagnosis:
    """Runs the smoke block in int4, which compiles, encodes, launches and copies."""
    workload = SmokeWorkload.load(WorkloadRequest())
    model = workload.recipe.model("int4")
    try:
        with open_named(row.backend, device) as backend:
            row.device, row.versions = backend.identity.device, backend.identity.versions
            output = workload.forward(
                MountedWeights(with_proven_kernels(backend), model), workload.inputs
            )
    except ROW_ERRORS as error:
        return _failed(row, error)
    verdict = smoke_verdict(model, workload.inputs, output)
    row.status, row.kernel_error, row.message = verdict.status, verdict.error, verdict.failure
    row.cure = verdict.failure and _WRONG_RESULT_CURE
    return row


def _examine(name: str, report: DoctorReport) -> list[Diagnosis]:
    if not is_gpu(name):
        return [_exercise(Diagnosis(backend=name, library="NumPy"), None)]
    survey, row = VendorSurvey(name), Diagnosis(backend=name)
    report.warnings += survey.warnings()
    try:
        devices = survey.devices()
    except BackendUnavailable as absence:
        row.status, row.message, row.cure = "skip", absence.reason, absence.cure
        row.library = survey.library()
        return [row]
    except ROW_ERRORS as error:
        row.library = survey.library()
        return [_failed(row, error)]
    row.library = survey.library()
    return [_exercise(replace(row, device=facts, versions={}), facts["index"]) for facts in devices]


def doctor() -> DoctorReport:
    folder = cache_folder()
    report = DoctorReport(cache=str(folder))
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (os.path.isdir(existing) and os.access(existing, os.W_OK)):
        report.warnings.append(f"{folder} cannot be written: set DTYPESWEEP_CACHE to a folder")
    for name in BACKENDS:
        with collecting_warnings(report.warnings):
            report.results += _examine(name, report)
    report.complete = True
    return report
