"""Chooses the workload for a request, and loads it."""

from dtypesweep.errors import collecting_warnings
from dtypesweep.measure.request import WorkloadRequest
from dtypesweep.measure.smoke import SmokeWorkload
from dtypesweep.measure.workload import Workload
from dtypesweep.spec.smoke import SMOKE


def workload_class(request: WorkloadRequest) -> type[Workload]:
    if request.source.model == SMOKE:
        return SmokeWorkload
    # Imported here, so that the default sweep does not wait for the readers of checkpoints.
    from dtypesweep.measure.language import LanguageWorkload

    return LanguageWorkload


def load_workload(request: WorkloadRequest) -> Workload:
    with collecting_warnings(warnings := list[str]()):
        workload = workload_class(request).load(request)
    workload.warnings.extend(warnings)
    return workload
